"""What FP8 scales from a bound cost beside scales from each token's peak, on trained transformers. It needs no GPU.

Usage: python benchmarks/bounded_scales.py
The fused denoising step rounds the results of GELU and of attention so. Here only they are rounded, and the error is
that of the layer which reads them.
"""

from pathlib import Path

import torch
import transformers

import thinbit

TEXT, TOKENS = Path(thinbit.__file__).parent / "llm" / "sample.txt", 500
PAIRS = {
    "openai-community/gpt2": {"GELU": ("mlp.c_fc", "mlp.c_proj"), "attention": ("attn.c_attn", "attn.c_proj")},
    "sentence-transformers/all-MiniLM-L6-v2": {
        "GELU": ("intermediate.dense", "output.dense"),
        "attention": ("attention.self.value", "attention.output.dense"),
    },
    "HuggingFaceTB/SmolLM2-360M-Instruct": {"attention": ("self_attn.v_proj", "self_attn.o_proj")},
}
"""In each block, the layer that gives the bound and the one that reads the codes."""


def weight_of(layer: torch.nn.Module) -> torch.Tensor:
    return layer.weight if isinstance(layer, torch.nn.Linear) else layer.weight.T


def error(x: torch.Tensor, weight: torch.Tensor, peaks: torch.Tensor) -> float:
    """Relative to each token's own output."""
    rounded = (x / peaks * 448).clamp(-448, 448).to(torch.float8_e4m3fn).float() * peaks / 448
    return float((((rounded - x) @ weight.T).norm(dim=-1) / (x @ weight.T).norm(dim=-1)).square().mean().sqrt())


def compare(first: torch.nn.Module, second: torch.nn.Module, inputs: dict) -> tuple[float, float]:
    """The bound's error over the peaks', and the bound over the median peak."""
    x, weight = inputs[second], weight_of(second)
    rows = slice(-x.shape[1], None)  # of gpt2's joined q, k and v, the last
    bound = inputs[first].norm(dim=-1).max() * weight_of(first)[rows].norm(dim=-1).max()
    bound += 0 if first.bias is None else first.bias[rows].abs().max()
    peaks = x.abs().amax(-1, keepdim=True)
    return error(x, weight, bound) / error(x, weight, peaks), float(bound / peaks.median())


@torch.no_grad()
def report(name: str) -> None:
    model, inputs = transformers.AutoModel.from_pretrained(name, dtype=torch.float32).eval(), {}
    blocks = next(module for module in model.modules() if isinstance(module, torch.nn.ModuleList))
    pairs = {
        kind: [[block.get_submodule(layer) for layer in names] for block in blocks]
        for kind, names in PAIRS[name].items()
    }
    for layer in (layer for each in pairs.values() for pair in each for layer in pair):
        layer.register_forward_pre_hook(lambda layer, arguments: inputs.update({layer: arguments[0][0]}))
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model(**tokenizer(TEXT.read_text(encoding="utf-8"), truncation=True, max_length=TOKENS, return_tensors="pt"))
    for kind, each in pairs.items():
        errors, slack = torch.tensor([compare(*pair, inputs) for pair in each]).T
        print(
            f"{name}, {kind}: {errors.mean():.2f} times the error, {errors.max():.2f} in the worst block. "
            f"The bound is {slack.min():.0f} to {slack.max():.0f} times the median peak."
        )


if __name__ == "__main__":
    for model_name in PAIRS:
        report(model_name)
