"""KL of each way of rounding every linear layer but the head, beside the peers' own quantizers.

Usage: python benchmarks/quality.py MODEL TEXT METHOD/SCHEME...
METHOD is `plain`, `search`, `calibrated`, `best`, `gptq` (llm-compressor's), or one of PEERS or AUTO_ROUND.
`best` and AutoRound take the text of `--effort best`. It runs on a GPU if there is one, and prints JSON Lines.
"""

import resource
import sys
import time
from functools import partial
from pathlib import Path

import torch
from judging import DEVICE, Judge, batches, load
from torch import Tensor, nn

import thinbit
from thinbit.formats.schemes import parse
from thinbit.recipes.effort import Effort

GROUP = 64
OURS = ("plain", "search", "calibrated", "best")
AUTO_ROUND = {
    "autoround": {"iters": 200},
    "autoround-ext": {"iters": 200, "enable_alg_ext": True},
    "autoround-best": {"iters": 1000},
    "autoround-best-ext": {"iters": 1000, "enable_alg_ext": True},
}
"""Its default recipe and `auto-round-best`, each also with the variants of SignRoundV2."""


def torchao_mx(rule: str, weight: Tensor, scheme: str) -> Tensor:
    from torchao.prototype.mx_formats.config import ScaleCalculationMode
    from torchao.prototype.mx_formats.constants import DTYPE_FP6_E2M3
    from torchao.prototype.mx_formats.mx_tensor import MXTensor

    element = {"mxfp8": torch.float8_e4m3fn, "mxfp6": DTYPE_FP6_E2M3, "mxfp4": torch.float4_e2m1fn_x2}[scheme]
    return MXTensor.to_mx(weight, element, 32, ScaleCalculationMode(rule)).dequantize(weight.dtype)


def torchao_nvfp4(weight: Tensor, scheme: str) -> Tensor:
    from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor, per_tensor_amax_to_scale

    scale = per_tensor_amax_to_scale(weight.abs().max())
    return NVFP4Tensor.to_nvfp4(weight, per_tensor_scale=scale).dequantize(weight.dtype)


def torchao_hqq(weight: Tensor, scheme: str) -> Tensor:
    from torchao.quantization.quant_primitives import _choose_qparams_and_quantize_affine_hqq as hqq

    codes, scale, zero, _ = hqq(weight, 4, GROUP, compute_dtype=weight.dtype, device="cpu", raw_output=True)
    return ((codes.reshape(-1, GROUP) - zero.reshape(-1, 1)) * scale.reshape(-1, 1)).view_as(weight)


def int4_arguments() -> object:
    from compressed_tensors.quantization import QuantizationArgs

    return QuantizationArgs(num_bits=4, symmetric=False, strategy="group", group_size=GROUP)


def nearest_int4(weight: Tensor, scheme: str) -> Tensor:
    from compressed_tensors.quantization import fake_quantize
    from compressed_tensors.quantization.utils import calculate_qparams

    low, high = weight.unflatten(1, (-1, GROUP)).aminmax(dim=-1)
    return fake_quantize(weight, *calculate_qparams(low, high, int4_arguments()), int4_arguments())


PEERS = {rule: partial(torchao_mx, rule) for rule in ("floor", "rceil", "even")}
PEERS |= {"torchao": torchao_nvfp4, "hqq": torchao_hqq, "rtn": nearest_int4}


def llm_compressor(model: nn.Module, scheme: str, rows: Tensor, judge: Judge) -> None:
    """Its defaults: columns in the order of their inputs' energy, and each block fed by the quantized ones before."""
    from compressed_tensors.quantization import QuantizationScheme
    from llmcompressor import oneshot
    from llmcompressor.modifiers.gptq import GPTQModifier

    if scheme == "int4:g64":
        settings = {"config_groups": {"all": QuantizationScheme(targets=["Linear"], weights=int4_arguments())}}
    else:
        settings = {"scheme": f"{scheme.upper()}A16"}
    oneshot(
        model=model,
        processor=judge.tokenizer,
        dataset=torch.utils.data.DataLoader(
            [{"input_ids": row, "attention_mask": torch.ones_like(row)} for row in rows]
        ),
        recipe=GPTQModifier(targets="Linear", ignore=["lm_head"], **settings),
        max_seq_length=rows.shape[1],
        num_calibration_samples=len(rows),
    )
    for layer in model.modules():  # the weights are now on the grid, so it need not round them again on each call
        layer.quantization_enabled = False


def auto_round(model: nn.Module, scheme: str, rows: Tensor, judge: Judge, recipe: dict[str, object]) -> nn.Module:
    """Returns the model with its dequantized weights. It works on bfloat16, so all else is put back in float32."""
    from auto_round import AutoRound
    from auto_round.schemes import QuantizationScheme

    formats = {
        "int4:g64": {"data_type": "int", "group_size": GROUP, "sym": False},
        "nvfp4": {"data_type": "nv_fp", "group_size": 16},
        "mxfp4": {"data_type": "mx_fp", "group_size": 32},
    }
    with torch.enable_grad():
        tuned, _ = AutoRound(
            model,
            judge.tokenizer,
            scheme=QuantizationScheme.from_dict({"bits": 4, "act_bits": 16, **formats[scheme]}),
            dataset=list(rows.cpu().split(8)),
            nsamples=len(rows),
            seqlen=rows.shape[1],
            device_map=str(DEVICE),
            low_cpu_mem_usage=False,
            enable_torch_compile=False,
            **recipe,
        ).quantize()
    model = load(judge.name)
    for name, layer in model.named_modules():
        if isinstance(layer, nn.Linear) and name != "lm_head":
            layer.weight.copy_(tuned.get_submodule(name).weight.detach())
    return model


def rounded(method: str, scheme: str, judge: Judge) -> tuple[nn.Module, float]:
    model = load(judge.name)
    rows = judge.calibration(Effort.best if method in ("best", *AUTO_ROUND) else Effort.normal)
    start = time.monotonic()
    if method in PEERS:
        for name, layer in model.named_modules():
            if isinstance(layer, nn.Linear) and name != "lm_head":
                layer.weight.copy_(PEERS[method](layer.weight.data, scheme))
    elif method == "gptq":
        llm_compressor(model, scheme, rows, judge)
    elif method in AUTO_ROUND:
        model = auto_round(model, scheme, rows, judge, AUTO_ROUND[method])
    elif method == "best":
        thinbit.quantize(model, scheme, skip="lm_head", calibration=batches(rows, 2), effort="best")
    else:
        settings = {"plain": {"search": False}, "search": {}, "calibrated": {"calibration": batches(rows, 4)}}
        thinbit.quantize(model, scheme, skip="lm_head", **settings[method])
    seconds = time.monotonic() - start
    if method in OURS and not parse(scheme).dynamic:  # as for the peers, so that no kernel's own rounding counts
        thinbit.dequantize(model)
    return model, seconds


if __name__ == "__main__":
    model_name, text, *cases = sys.argv[1:]
    judge = Judge(model_name, Path(text))
    for case in cases:
        result, seconds = rounded(*case.split("/"), judge)
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
        judge.show(case, **judge.kl(result), seconds=round(seconds), peak_gb_so_far=round(peak, 2))
        del result
