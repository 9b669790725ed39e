"""The text and the measure that the accuracy benchmarks share.

The first half of the text calibrates and tunes. The last quarter judges. The third is for developing methods on.
Source code from Python's standard library judges too. With CALIBRATE_ON_CODE set, other modules of it are a quarter of
the text that calibrates.
"""

import importlib
import inspect
import json
import os
from pathlib import Path

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.pytorch_utils import Conv1D

from thinbit.recipes.effort import GIVEN_TEXT, Effort

JUDGED_WINDOWS, JUDGED_LENGTH = 8, 512
JUDGED_CODE = "argparse difflib statistics"
SEEN_CODE = "ast calendar configparser dataclasses enum fractions ftplib logging pickle pprint shutil tarfile zipfile"
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


def load(name: str) -> nn.Module:
    """In float32. GPT-2's layers become nn.Linear, which is all that the peers take."""
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval().requires_grad_(False)
    for path, layer in list(model.named_modules()):
        if isinstance(layer, Conv1D):
            linear = nn.Linear(layer.nx, layer.nf, device="meta")
            linear.weight, linear.bias = nn.Parameter(layer.weight.t().contiguous(), False), layer.bias
            model.set_submodule(path, linear)
    return model.to(DEVICE)


def windows(ids: Tensor, count: int, length: int) -> Tensor:
    return ids.unfold(0, length, (len(ids) - length) // count)[:count]


def batches(rows: Tensor, size: int) -> list[dict[str, object]]:
    return [{"input_ids": ids, "use_cache": False} for ids in rows.split(size)]


class Judge:
    def __init__(self, name: str, text: Path) -> None:
        self.name, self.tokenizer = name, AutoTokenizer.from_pretrained(name)
        ids, code = self._ids(text.read_text("utf-8")), self._code(JUDGED_CODE)
        self.seen = ids[: len(ids) // 2]
        if os.environ.get("CALIBRATE_ON_CODE"):
            seen_code = windows(self._code(SEEN_CODE), len(self.seen) // 3 // JUDGED_LENGTH, JUDGED_LENGTH)
            self.seen = torch.cat((self.seen, seen_code.flatten()))
        unseen = {"": ids[len(ids) * 3 // 4 :], "code_": code}
        self.unseen = {kind: windows(each, JUDGED_WINDOWS, JUDGED_LENGTH) for kind, each in unseen.items()}
        model = load(name)
        self.reference = {kind: [_log_probs(model, row).cpu() for row in rows] for kind, rows in self.unseen.items()}

    def calibration(self, effort: Effort) -> Tensor:
        """As much text as the commands take at this effort."""
        return windows(self.seen, GIVEN_TEXT[effort].calibration, GIVEN_TEXT[effort].length)

    def kl(self, model: nn.Module) -> dict[str, float]:
        """Mean KL from float32 in nats per token, and its standard error over the windows, on each kind of text."""
        figures = {}
        for kind, rows in self.unseen.items():
            pairs = ((p.to(DEVICE), _log_probs(model, row)) for p, row in zip(self.reference[kind], rows, strict=True))
            each = torch.stack([(p.exp() * (p - q)).sum(-1).mean() for p, q in pairs])
            figures |= {f"{kind}kl": each.mean(), f"{kind}error": each.std() / len(each) ** 0.5}
        return {name: round(float(value), 6) for name, value in figures.items()}

    def _code(self, modules: str) -> Tensor:
        return self._ids("".join(inspect.getsource(importlib.import_module(name)) for name in modules.split()))

    def _ids(self, text: str) -> Tensor:
        return torch.tensor(self.tokenizer(text, add_special_tokens=False, verbose=False).input_ids, device=DEVICE)

    def show(self, case: str, **figures: object) -> None:
        print(json.dumps({"model": self.name, "case": case, **figures}), flush=True)


@torch.no_grad()
def _log_probs(model: nn.Module, window: Tensor) -> Tensor:
    return model(window[None], use_cache=False).logits[0, :-1].log_softmax(-1)
