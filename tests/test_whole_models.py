"""Whole objects that commit 0610b30 stored with `torch.save` open, and compute what they did."""

import gzip
import io
import json
from pathlib import Path

import pytest
import torch
from support import python, relative

import thinbit
from thinbit.nn.patch import Owner, owner_of

FOLDER = Path(__file__).parent / "data/version_1/whole_models"
NAMES = sorted(file.name.removesuffix(".pt.gz") for file in FOLDER.iterdir())
MODELS = [name for name in NAMES if name not in ("plan", "encoded", "transformers_generator")]
# These outputs came from kernels that round their operands to bfloat16. In "h100", two layers with fp8 activations
# follow, which turn any such difference into whole steps of fp8.
LIMITS = dict.fromkeys(("integers", "tied", "transformers_experts", "transformers_h100_experts"), 0.02) | {"h100": 0.06}

# thinbit warns when a model falls back to a slower path.
pytestmark = pytest.mark.filterwarnings("error:thinbit")


def load(name):
    return torch.load(io.BytesIO(gzip.decompress((FOLDER / f"{name}.pt.gz").read_bytes())), weights_only=False)


def error_of(model, stored):
    with torch.no_grad():
        output = model(*stored["args"], **stored["kwargs"])
    return relative(output if isinstance(output, torch.Tensor) else output[0], stored["output"])


@pytest.mark.parametrize("name", MODELS)
def test_a_model_computes_what_it_did_and_can_be_stored_again(name):
    stored, file = load(name), io.BytesIO()
    torch.save(stored["model"], file)
    for model in (stored["model"], torch.load(io.BytesIO(file.getvalue()), weights_only=False)):
        assert error_of(model, stored) < LIMITS.get(name, 1e-4)


@pytest.mark.parametrize("name", ["training_fp8", "transformers_training"])
def test_a_training_conversion_can_be_undone(name):
    model = load(name)["model"]
    assert {owner_of(module) for module in model.modules()} == {None, Owner.TRAINING}
    thinbit.train.convert(model, "bf16")
    assert {owner_of(module) for module in model.modules()} == {None}


@pytest.mark.parametrize("name", ["diffusers_pixart", "diffusers_other"])
def test_a_diffusion_transformer_can_be_optimized_again(name):
    stored = load(name)
    assert owner_of(stored["model"]) is Owner.DIFFUSION
    thinbit.diffusion.optimize(stored["model"], "fp8", fuse=False, compile=False)
    assert error_of(stored["model"], stored) < 1e-4


def test_a_generator_gives_the_tokens_that_it_did():
    stored = load("transformers_generator")
    assert stored["generator"].generate([1, 2, 3], 8, stop_tokens=()) == stored["tokens"]
    assert stored["generator"].loop == "fused"


def test_a_plan_keeps_its_measurements_alone_and_on_its_model():
    stored = load("plan")
    assert json.dumps(stored["plan"].to_dict()) == json.dumps(stored["content"])
    assert thinbit.Plan.of(load("autoquant")["model"]).result == stored["plan"].result is not None


def test_encoded_tensors_keep_their_values_and_formats():
    for encoded, name, values in load("encoded"):
        assert torch.equal(encoded.decode(), values) and encoded.spec == thinbit.encode(values, name).spec


def test_torch_load_may_be_the_first_to_import_thinbit():
    code = """
import gzip, io, torch
for file in sys.argv[1:]:
    print(type(torch.load(io.BytesIO(gzip.open(file).read()), weights_only=False)).__name__)
"""
    assert python(code, FOLDER / "training_fp8.pt.gz", FOLDER / "encoded.pt.gz").split() == ["dict", "list"]
