"""The text and the measure that the accuracy benchmarks share.

The first half of the text calibrates and tunes. The last quarter judges. The third is for developing methods on.
"""

import json
from pathlib import Path

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.pytorch_utils import Conv1D

JUDGED_WINDOWS, JUDGED_LENGTH = 8, 512
CALIBRATION_WINDOWS, CALIBRATION_LENGTH = 64, 256
"""What `--effort normal` takes."""


def load(name: str) -> nn.Module:
    """In float32. GPT-2's layers become nn.Linear, which is all that the peers take."""
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval().requires_grad_(False)
    for path, layer in list(model.named_modules()):
        if isinstance(layer, Conv1D):
            linear = nn.Linear(layer.nx, layer.nf, device="meta")
            linear.weight, linear.bias = nn.Parameter(layer.weight.t().contiguous(), False), layer.bias
            model.set_submodule(path, linear)
    return model


def windows(ids: Tensor, count: int, length: int) -> Tensor:
    return ids.unfold(0, length, (len(ids) - length) // count)[:count]


def batches(rows: Tensor, size: int) -> list[dict[str, object]]:
    return [{"input_ids": ids, "use_cache": False} for ids in rows.split(size)]


class Judge:
    def __init__(self, name: str, text: Path) -> None:
        self.name, self.tokenizer = name, AutoTokenizer.from_pretrained(name)
        ids = torch.tensor(self.tokenizer(text.read_text("utf-8"), add_special_tokens=False, verbose=False).input_ids)
        self.seen = ids[: len(ids) // 2]
        self.unseen = windows(ids[len(ids) * 3 // 4 :], JUDGED_WINDOWS, JUDGED_LENGTH)
        model = load(name)
        self.reference = [_log_probs(model, window) for window in self.unseen]

    def kl(self, model: nn.Module) -> dict[str, float]:
        """Mean KL from float32 in nats per token, and its standard error over the windows."""
        pairs = zip(self.reference, self.unseen, strict=True)
        each = torch.stack([(p.exp() * (p - _log_probs(model, window))).sum(-1).mean() for p, window in pairs])
        return {"kl": round(float(each.mean()), 6), "error": round(float(each.std()) / len(each) ** 0.5, 6)}

    def show(self, case: str, **figures: object) -> None:
        print(json.dumps({"model": self.name, "case": case, **figures}), flush=True)


@torch.no_grad()
def _log_probs(model: nn.Module, window: Tensor) -> Tensor:
    return model(window[None], use_cache=False).logits[0, :-1].log_softmax(-1)
