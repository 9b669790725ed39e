"""The shapes and schemes that `thinbit bench` measures unless it is given others."""

from typing import NamedTuple

from thinbit.formats.schemes import Scheme, parse


class Preset(NamedTuple):
    cases: dict[tuple[int, int], tuple[int, ...]]
    """The row counts for each (inputs, outputs)."""
    schemes: tuple[str, ...] = ()
    """Empty means the device's."""


ROWS = {"cuda": (1, 16, 128, 8192), "cpu": (1, 16)}
SCHEMES = {
    "cuda": ("int8", "fp8", "mxfp8", "mxfp6", "mxfp4", "nvfp4", "int4:g128", "int8+int8", "fp8+fp8", "fp8+fp8:fast"),
    "cpu": ("int8", "int8+int8", "int4:g128"),
}
# q/k/v, o, gate/up and down. No row counts means the device's.
LINEAR = {
    "llama-3.1-8b": Preset(dict.fromkeys([(4096, 6144), (4096, 4096), (4096, 28672), (14336, 4096)], ())),
    "qwen2.5-7b": Preset(dict.fromkeys([(3584, 4608), (3584, 3584), (3584, 37888), (18944, 3584)], ())),
    "accumulation": Preset(
        {(8192, 8192): (8192,), (7168, 8192): (65536,), (8192, 3584): (65536,), (4096, 14336): (8192,)},
        ("fp8+fp8:fast", "fp8+fp8", "fp8+fp8:acc32"),
    ),
}
CAST_SHAPE = (4096, 11008)
CAST_FORMATS = ("mxfp8", "mxfp8_e5m2", "mxfp6", "mxfp6_e3m2", "mxfp4", "nvfp4", "fp8", "int8")
TORCHAO_SCHEMES = ("int8wo", "int8dq", "int4wo-64", "float8wo", "float8dq-tensor", "float8dq-row")
DECODE_SCHEMES = ("bf16", *TORCHAO_SCHEMES, "mxfp8", "mxfp6", "mxfp4", "nvfp4")
DIFFUSION_SCHEMES = {"cpu": ("float", "int8+int8", "auto"), "cuda": ("float", "fp8+fp8", "int8+int8", "auto")}


def scheme_of(name: str) -> Scheme:
    """Also takes "bf16", the usual name of a benchmark's float row."""
    return parse("float" if name.strip().lower() == "bf16" else name)
