"""One layer of Qwen3-30B-A3B's experts, quantized, beside every bfloat16 implementation of transformers that runs.

Usage: python benchmarks/h100_experts.py [SCHEME...]
Prints JSON Lines of microseconds. Each call routes its tokens anew, so the weights come from memory.
"""

import copy
import json
import sys
from functools import partial

import torch
from transformers import Qwen3MoeConfig
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts

import thinbit
from thinbit.measure.graphs import waiting_refused
from thinbit.measure.timing import in_turns
from thinbit.nn.plan import Layer

CONFIG = {"hidden_size": 2048, "moe_intermediate_size": 768, "num_experts": 128, "num_experts_per_tok": 8}
TOKENS = (1, 16, 64, 256, 1024, 8192)
ROUTINGS = 16
SLOW = ("bf16 eager", "bf16 batched_mm")
"""They fall ever further behind with more tokens."""
DEVICE = torch.device("cuda", 0)


def routing(tokens: int) -> tuple[torch.Tensor, ...]:
    shares, chosen = torch.rand(tokens, CONFIG["num_experts"], device=DEVICE).topk(CONFIG["num_experts_per_tok"])
    return torch.randn(tokens, CONFIG["hidden_size"], device=DEVICE).bfloat16(), chosen, shares.bfloat16()


def layers_for(schemes: list[str]) -> dict[str, torch.nn.Module]:
    with DEVICE:
        plain = Qwen3MoeExperts(Qwen3MoeConfig(**CONFIG)).bfloat16()
    for parameter in plain.parameters():
        parameter.normal_(0, 0.02)
    layers = {}
    for name in ("eager", *ALL_EXPERTS_FUNCTIONS):
        layer = layers[f"bf16 {name}"] = copy.copy(plain)
        layer.config = Qwen3MoeConfig(**CONFIG, experts_implementation=name)
    layers["bf16 grouped_mm compiled"] = torch.compile(layers["bf16 grouped_mm"], dynamic=False)
    for scheme in schemes:
        layers[scheme] = copy.deepcopy(plain)
        thinbit.quantize(layers[scheme], thinbit.Plan((Layer(name="", scheme=scheme),)), search=False)
    return layers


@torch.no_grad()
def main(schemes: list[str]) -> None:
    layers = layers_for(schemes)
    for tokens in TOKENS:
        inputs, calls, waiting, absent = [routing(tokens) for _ in range(ROUTINGS)], {}, set(), {}
        for name, layer in layers.items():
            if name in SLOW and tokens > 16:
                continue
            try:
                layer(*inputs[0])
            except (ImportError, ValueError, OSError) as error:  # some need packages or the hub
                absent[name] = type(error).__name__
                continue
            calls[name] = [partial(layer, *each) for each in inputs]
            try:
                with waiting_refused():
                    layer(*inputs[0])
            except RuntimeError:
                waiting.add(name)
        times = {name: round(time, 1) for name, time in in_turns(calls, DEVICE, rounds=3, by_clock=waiting).items()}
        best = min(time for name, time in times.items() if name.startswith("bf16"))
        speeds = {name: round(best / times[name], 2) for name in schemes}
        print(json.dumps({"tokens": tokens, "us": times, "over_fastest_bf16": speeds, "absent": absent}), flush=True)


if __name__ == "__main__":
    main(sys.argv[1:] or ["fp8", "fp8+fp8", "fp8:block+fp8:block", "int4", "mxfp4"])
