"""The last task of a sweep, in a child: the time of each layer's three GEMMs on each backend."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from thinbit.compat.aten import scaled_mm
from thinbit.errors import ThinbitError, first_line
from thinbit.measure.timing import Call, microseconds
from thinbit.train.sweep.subject import Subject
from thinbit.train.sweep.trial import Findings, set_up

Backend = Callable[[Tensor, Tensor], Call]
GEMMS = ("forward", "input gradient", "weight gradient")
TEMPLATE_ONLY: dict[str, Any] = {
    "max_autotune_gemm": True,
    "max_autotune_gemm_backends": "TRITON",
    "triton.num_decompose_k_splits": 0,  # that candidate calls cuBLAS
    "shape_padding": False,
}
LARGE_TILES = {"test_configs.autotune_choice_desc_regex": r"BLOCK_K=64, BLOCK_M=128, BLOCK_N=(128|256)"}
"""Each tile takes seconds to compile, for each shape, and the small ones cannot win on a large GEMM."""
LARGE_SIDE = 256
FP8_MULTIPLE = 16


def time_gemms(subject: Subject, machine: dict[str, Any], layers: list[dict[str, Any]], tokens: int) -> Findings:
    device = set_up(machine)
    rows: list[dict[str, Any]] = []
    for layer in layers:
        m, k, n = max(1, round(layer["rows"] * tokens)), layer["inputs"], layer["outputs"]
        for gemm, shape in zip(GEMMS, [(m, k, n), (m, n, k), (n, m, k)], strict=True):
            row = {"layer": layer["name"], "calls": layer["calls"], "product": gemm, "shape": shape}
            rows.append(row | {"microseconds": {}, "refusals": {}})
    for name, backend in backends(device, machine["compile"]).items():
        for row in rows:
            try:
                call = backend(*operands(row["product"], *row["shape"], device=device))
                row["microseconds"][name] = microseconds([call], device)
            except Exception as error:
                row["refusals"][name] = first_line(error)
            yield {"rows": rows}


def backends(device: torch.device, compile: bool) -> dict[str, Backend]:
    """The one that compiles comes last, so that a time limit costs the least."""
    by_tensor, by_row = (functools.partial(_scaled, by_row=by_row) for by_row in (False, True))
    if device.type != "cuda":
        return {"bf16": _plain, "float32": lambda a, b: _plain(a.float(), b.float()), "fp8 by tensor": by_tensor}
    found: dict[str, Backend] = {"cuBLAS bf16": _plain, "fp8 by tensor": by_tensor, "fp8 by row": by_row}
    return found | ({"Triton bf16": _template} if compile else {})


def operands(gemm: str, m: int, k: int, n: int, *, device: torch.device) -> tuple[Tensor, Tensor]:
    """[m, k] and [k, n], laid out as a linear layer has them."""
    randn = functools.partial(torch.randn, device=device, dtype=torch.bfloat16)
    left = randn(k, m).T if gemm == "weight gradient" else randn(m, k)
    return left, randn(n, k).T if gemm == "forward" else randn(k, n)


def _plain(a: Tensor, b: Tensor) -> Call:
    return functools.partial(torch.mm, a, b)


def _scaled(a: Tensor, b: Tensor, *, by_row: bool) -> Call:
    """The GEMM alone, of operands that are already fp8 and K-major."""
    if a.is_cuda and (b.shape[0] % FP8_MULTIPLE or b.shape[1] % FP8_MULTIPLE):
        raise ThinbitError(f"needs sizes that are multiples of {FP8_MULTIPLE}")
    a, b = a.to(torch.float8_e4m3fn).contiguous(), b.to(torch.float8_e4m3fn).T.contiguous().T
    shapes = [(a.shape[0], 1), (1, b.shape[1])] if by_row else [(), ()]
    scale_a, scale_b = (torch.ones(shape, device=a.device) for shape in shapes)
    return functools.partial(scaled_mm, a, b, scale_a, scale_b, out_dtype=torch.bfloat16)


def _template(a: Tensor, b: Tensor) -> Call:
    torch.compiler.reset()  # after a few shapes, torch would stop compiling and call cuBLAS
    options = TEMPLATE_ONLY | (LARGE_TILES if min(*a.shape, *b.shape) >= LARGE_SIDE else {})
    compiled = torch.compile(lambda x, y: x @ y, dynamic=False, fullgraph=True, options=options)
    compiled(a, b)
    return functools.partial(compiled, a, b)
