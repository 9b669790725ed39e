"""Layers that other libraries' checkpoints and adapters bring, against their dequantized weights in float32."""

import copy

import pytest
import torch
from families import build, own_logits, with_lora
from support import relative, tiny

import thinbit
from thinbit.formats.schemes import Scheme
from thinbit.io.foreign.packed import eight_bit
from thinbit.nn.convert import convert
from thinbit.nn.layers import Stored
from thinbit.nn.reordered import reorder

pytestmark = pytest.mark.filterwarnings("ignore:.*through transformers")
HALF = {"device": "cuda", "dtype": torch.float16}


def assert_decodes_alike(model, loop=None):
    """Each token is the likeliest within rounding. The median allows for a router's ties."""
    exact = copy.deepcopy(model).float()
    thinbit.dequantize(exact)
    model.to(**HALF)
    generator = thinbit.Generator(model)
    ids = generator.generate(list(range(3, 23)), 12, stop_tokens=())
    expected = own_logits(exact, ids[:-1], 12).cpu()
    assert (expected.amax(1) - expected[range(12), ids[-12:]]).median() < 0.01 * expected.std()
    errors = (own_logits(model, ids[:-1], 12).float().cpu() - expected).norm(dim=1) / expected.norm(dim=1)
    assert errors.median() < 0.01 and generator.loop == (loop or generator.loop), generator.notes


@pytest.mark.parametrize("scheme", ["int8", "int4:g32"])
@pytest.mark.parametrize("kind", ["llama4", "jetmoe"])
def test_experts_without_the_common_interface(kind, scheme):
    thinbit.quantize(model := tiny(kind), scheme)
    assert_decodes_alike(model)


def test_lora_on_experts():
    thinbit.quantize(model := build("qwen3_moe", moe_intermediate_size=64), "int8")
    assert_decodes_alike(
        with_lora(model, targets=["q_proj"], target_parameters=["experts.gate_up_proj", "experts.down_proj"])
    )


@pytest.mark.parametrize("scheme", ["int8", "int4:g32", "int5:g32"])
def test_an_untied_table_stays_in_the_fused_loop(scheme):
    thinbit.quantize(model := build("llama3"), scheme, embeddings=True)
    assert_decodes_alike(model, "fused")


def test_reordered_columns():
    thinbit.quantize(model := build("llama3"), "int4:g32")
    reorder(model.model.layers[0].mlp.down_proj, torch.randperm(192))
    assert_decodes_alike(model, "CUDA graph")


@pytest.mark.parametrize("rows", [1, 8, 300])
@pytest.mark.parametrize(("cover", "groups"), [("row", 1), ("g32", 8), ("g128", 2)])
def test_negative_int8_scales(cover, groups, rows):
    codes, scales = torch.randint(-128, 128, (192, 256), dtype=torch.int8), torch.randn(192, groups) / 500
    weight, layer = eight_bit("layer", "int8", cover, codes, scales), torch.nn.Linear(256, 192, bias=False)
    convert(layer, Stored.of(weight, Scheme(weight.spec), torch.float32, ()), torch.float32)
    x = torch.randn(rows, 256)
    expected = x @ (codes * scales.repeat_interleave(256 // groups, 1)).T
    assert relative(layer.to(**HALF)(x.to(**HALF)).float().cpu(), expected) < 0.005
