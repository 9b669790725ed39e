"""What vLLM does with a compressed-tensors checkpoint, as data. It is read from the source of vLLM 0.26 and 0.36.

benchmarks/h100_vllm_exports.py checks it in a real server.
"""

from dataclasses import dataclass
from importlib import metadata
from typing import Any

from packaging.version import Version

from thinbit.formats.schemes import Scheme
from thinbit.io.foreign import compressed
from thinbit.models.causal import runs_on_text

FOR_EXPERTS = (
    *(f"int4:g{group}:sym" for group in (32, 64, 128)),
    *("int8:g128", "int8+int8", "fp8+fp8", "fp8:block+fp8:g128", "nvfp4", "mxfp4"),
)
FOR_LINEAR = (*FOR_EXPERTS, "int4:g32", "int4:g64", "int4:g128", "int8", "int8:g32", "int8:g64", "fp8", "fp8:tensor")
MXFP4_ACTIVATIONS = (
    "On a Blackwell card, vLLM also quantizes the activations of mxfp4 layers to four bits, which adds error that "
    "thinbit has not measured."
)
FUSED = (
    ("q_proj", "k_proj", "v_proj"),
    ("query", "key", "value"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
    ("in_proj_qkv", "in_proj_z"),
    ("in_proj_b", "in_proj_a"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
)
"""The children of one module that vLLM runs as one GEMM, in the order of its rows."""
GATES = ("gate", "router", "router.proj", "router.layer", "shared_expert_gate", "in_proj_b", "in_proj_a", "in_proj_ba")
"""vLLM builds routers and the shared expert's gate in float. A DeltaNet's gates are too narrow for its kernels."""
EXPERT_LAYERS = ("gate_proj", "up_proj", "down_proj")
"""vLLM looks up the scheme of a layer's experts under these names, whatever their tensors are called."""
MAMBA_MIXER = ("in_proj", "x_proj", "dt_proj", "out_proj")


@dataclass(frozen=True)
class Architecture:
    """Where one differs from the tables above."""

    fused: tuple[tuple[str, ...], ...] = ()
    floats: tuple[str, ...] = ()
    """Layers that every export leaves in float."""
    floats_if_served: tuple[str, ...] = ()
    """Those that hold most of the weights. An export for another reader may quantize them."""
    mxfp4_experts: bool = False
    """It takes experts only in OpenAI's MXFP4 layout, and then every other layer in float."""
    always_split: bool = False
    """Beside any quantized layer, transformers too takes the experts one by one, even in float."""
    expert_names_until: tuple[str, tuple[str, str, str]] | None = None
    """The last version of vLLM that wants other names for the experts' tensors, and those names."""


FLOAT_HEAD = ("bloom", "chameleon", "falcon_h1", "mamba2", "opt", "phimoe", "qwen3_next", "zamba2")
ARCHITECTURES = {
    **dict.fromkeys(FLOAT_HEAD, Architecture(floats=("lm_head",))),
    **dict.fromkeys(
        ("mamba", "falcon_mamba", "jamba"), Architecture(floats=("lm_head",), floats_if_served=MAMBA_MIXER)
    ),
    **dict.fromkeys(("deepseek_v32", "glm_moe_dsa"), Architecture(floats=("indexer.wk", "indexer.weights_proj"))),
    "gpt_oss": Architecture(floats=("lm_head",), mxfp4_experts=True),
    "granitemoe": Architecture(expert_names_until=("0.28", ("w1", "w3", "w2"))),
    "llama4_text": Architecture(always_split=True),
    "modernbert": Architecture(floats_if_served=("Wqkv", "Wi", "Wo", "dense", "classifier")),
    "olmo_hybrid": Architecture(fused=(("q_proj", "k_proj", "v_proj", "g_proj"),)),
}
"""By the `model_type` of the text model."""
OWN_CLASSES = (
    *("blip-2", "bloom", "canary", "cohere_asr", "cohere_asr_v2", "colmodernvbert", "colpali", "falcon", "falcon_h1"),
    *("falcon_mamba", "gptj", "inkling2", "inkling2_loop", "inkling_mm_model", "inkling_text", "jamba", "kimi_linear"),
    *("mamba", "mamba2", "minicpm_ocr", "minicpmv4_6", "minicpmv4_7", "mpt", "nemotron_h", "nemotron_h_omni"),
    *("olmo_hybrid", "qwen2_audio", "qwen3_5", "qwen3_5_moe", "qwen3_5_moe_text", "qwen3_5_text", "qwen3_next"),
    *("qwen4_exp", "qwen4_exp_text", "qwen4_moe", "stablelm", "whisper", "zamba2"),
)
"""The model types that vLLM implements itself, among those that its transformers backend cannot run."""


def has_model(model: Any) -> bool:
    through_transformers = model.is_backend_compatible() and runs_on_text(model.config, type(model))
    return through_transformers or model.config.model_type in OWN_CLASSES


def runs(scheme: Scheme, *, experts: bool) -> bool:
    """Whether it has a kernel for the scheme, with the arithmetic that thinbit measured."""
    if scheme.weights.sparse or scheme.accumulation:
        return False
    return str(compressed.as_written(scheme)) in (FOR_EXPERTS if experts else FOR_LINEAR)


def expert_names(architecture: Architecture) -> tuple[tuple[str, str, str], str | None]:
    """The names of one expert's tensors, for the vLLM that is installed or else for the latest. Also a note on that."""
    if architecture.expert_names_until is None:
        return EXPERT_LAYERS, None
    last, names = architecture.expert_names_until
    installed = next((each.version for each in metadata.distributions(name="vllm")), None)
    if installed and Version(installed).release[:2] <= Version(last).release:
        return (
            names,
            f"The experts are named for vLLM {installed}, which is installed. Versions after {last} misread them.",
        )
    return (
        EXPERT_LAYERS,
        f"The experts are named for vLLM after {last}. For an older one, export where it is installed.",
    )
