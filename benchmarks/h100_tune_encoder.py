"""`thinbit tune` on a trained encoder, and then the saved model beside bf16, both after `thinbit.optimize`.

python benchmarks/h100_tune_encoder.py [google-bert/bert-base-uncased] [--text FILE] [--scheme NAME ...]
"""

import argparse
import statistics
import tempfile
from collections import Counter
from functools import partial
from pathlib import Path

import torch

import thinbit
from thinbit.io.text_model import open_model
from thinbit.measure.timing import interleave, seconds
from thinbit.recipes.tune import TuneJob, tune

CUDA = torch.device("cuda", 0)


def tuned(name, text=None, schemes=None):
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder) / "tuned"
        result = tune(TuneJob(model=name, out=out, dtype="bfloat16", text=text or (), schemes=schemes))
        model = thinbit.load(out, device=CUDA)
    plan = result.saved.plan
    print(f"Tuned in {result.elapsed:.0f} s.", dict(Counter(layer.scheme for layer in plan)), plan.result, flush=True)
    print(*result.about, *plan.notes, sep="\n", flush=True)
    return model


@torch.no_grad()
def compare(model, name):
    models = {"tuned": model.eval(), "bf16": open_model(name, "cuda", "bfloat16").model}
    ids = torch.randint(1000, 20000, (64, 256), device=CUDA)
    for each in models.values():
        thinbit.optimize(each, inputs=[ids])
    samples = interleave({key: partial(seconds, partial(each, ids), CUDA) for key, each in models.items()}, rounds=20)
    ours, theirs = (statistics.median(samples[key]) * 1e3 for key in models)
    print(f"64 x 256 tokens after loading: {ours:.2f} ms, and {theirs:.2f} in bf16: {theirs / ours:.2f}x", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="google-bert/bert-base-uncased")
    parser.add_argument("--text", type=Path)
    parser.add_argument("--scheme", action="append")
    options = parser.parse_args()
    compare(tuned(options.model, options.text, options.scheme), options.model)
