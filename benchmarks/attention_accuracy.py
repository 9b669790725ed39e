"""The error of FP8 attention on the queries, keys and values of trained models. It runs the torch twin, on a CPU.

Usage: python benchmarks/attention_accuracy.py
Prints JSON Lines: the norm of the error over that of attention's result, in the mean and in the worst layer. No query
is masked, as in diffusion. `plain_fp8` has both matmuls in e4m3, with a scale for each head.
"""

import json
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
import transformers
from matplotlib.cbook import get_sample_data
from PIL import Image
from torch import Tensor

import thinbit
from thinbit.kernels.attention.diffusion_fp8_reference import attend_fp8

TEXT, TOKENS = Path(thinbit.__file__).parent / "llm" / "sample.txt", 1024
QUERY_STEP = 4
errors: list[dict[str, float]] = []


def in_fp8(x: Tensor) -> Tensor:
    scale = x.abs().amax((2, 3), keepdim=True) / 448
    return (x / scale).to(torch.float8_e4m3fn).float() * scale


def judge(q: Tensor, k: Tensor, v: Tensor) -> dict[str, float]:
    """[batch, heads, tokens, head size]"""
    heads, factor = q.shape[1], q.shape[3] ** -0.5
    k, v = (x.repeat_interleave(heads // x.shape[1], 1) for x in (k, v))
    expected = (q @ k.mT * factor).softmax(3) @ v
    ours = attend_fp8(*(x.transpose(1, 2).flatten(2) for x in (q, k, v)), heads)
    scores = in_fp8(q) @ in_fp8(k).mT * factor
    weights = (scores - scores.amax(3, keepdim=True)).exp()
    plain = in_fp8(weights) @ in_fp8(v) / weights.sum(3, keepdim=True)
    found = {"thinbit": ours.unflatten(2, (heads, -1)).transpose(1, 2), "plain_fp8": plain}
    return {name: float((y - expected).norm() / expected.norm()) for name, y in found.items()}


def judged_attention(module: torch.nn.Module, q: Tensor, k: Tensor, v: Tensor, *args: object, **kwargs: object):
    errors.append(judge(q[:, :, ::QUERY_STEP], k, v))
    return transformers.AttentionInterface()["sdpa"](module, q, k, v, *args, **kwargs)


def run_models() -> Iterator[str]:
    options = {"dtype": torch.float32, "attn_implementation": "judged"}
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    ids = transformers.AutoTokenizer.from_pretrained(name)(TEXT.read_text("utf-8"), return_tensors="pt").input_ids
    transformers.AutoModel.from_pretrained(name, **options)(ids[:, :TOKENS])
    yield f"{name}, {min(ids.shape[1], TOKENS)} tokens"
    name = "HuggingFaceTB/SmolVLM-256M-Instruct"
    image = Image.open(get_sample_data("grace_hopper.jpg")).resize((512, 512))
    pixels = torch.tensor(np.array(image)).permute(2, 0, 1)[None] / 127.5 - 1
    transformers.AutoModel.from_pretrained(name, **options).vision_model(pixel_values=pixels)
    yield f"{name}'s vision tower, 1024 tokens"


@torch.no_grad()
def main() -> None:
    transformers.AttentionInterface.register("judged", judged_attention)
    for model in run_models():
        columns = {name: np.array([layer[name] for layer in errors]) for name in errors[0]}
        result = {name: {"mean": each.mean().round(4), "worst": each.max().round(4)} for name, each in columns.items()}
        print(json.dumps({"model": model, "layers": len(errors), **result}), flush=True)
        errors.clear()


if __name__ == "__main__":
    main()
