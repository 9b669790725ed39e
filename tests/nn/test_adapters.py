import copy

import peft
import pytest
import torch
from support import batch_for, quantized_linear, relative, snapshot, tiny

import thinbit

pytestmark = pytest.mark.filterwarnings("ignore:fan_in_fan_out", "ignore:thinbit. a change")


def adapted(model, **options):
    return peft.get_peft_model(model, peft.LoraConfig(r=4, lora_alpha=16, target_modules="all-linear", **options))


@pytest.mark.parametrize("first", [True, False])
@pytest.mark.parametrize(
    ("kind", "scheme", "options"),
    [
        ("llama", "int8", {}),
        ("llama", "int8+int8", {}),
        ("llama", "int8:g32", {"use_dora": True}),
        ("gpt2", "int8", {}),
    ],
)
def test_every_adapter_trains_and_the_merged_model_is_close(kind, scheme, options, first):
    model, batch = tiny(kind), batch_for(kind)
    model = adapted(model, **options) if first else model
    plan = thinbit.quantize(model, scheme)
    model = model if first else adapted(model, **options)
    assert all(layer.reason == "part of a LoRA adapter" for layer in plan if ".lora_" in layer.name)
    start = model.eval()(**batch).logits.detach()
    trained = {name: each for name, each in model.named_parameters() if each.requires_grad}
    optimizer, losses = torch.optim.Adam(trained.values(), 0.01), []
    for _ in range(4):
        optimizer.zero_grad()
        losses.append(model(**batch, labels=batch["input_ids"]).loss)
        losses[-1].backward()
        optimizer.step()
    assert len(trained) >= 16 and all(each.grad.any() for each in trained.values()) and losses[-1] < losses[0]
    unmerged = model(**batch).logits
    merged = model.merge_and_unload(safe_merge=first)
    assert relative(merged(**batch).logits, unmerged) < 0.06 < 0.3 < relative(start, unmerged)
    assert {layer.scheme for layer in thinbit.Plan.of(merged) if "mlp" in layer.name} == {scheme}


@pytest.mark.parametrize("scheme", ["int4:g32", "nvfp4", "mxfp6", "fp8:block", "int8:2of4", "float:2of4"])
def test_a_change_is_rounded_once_and_no_change_keeps_every_value(scheme):
    _, layer = quantized_linear(64, 32, scheme)
    before = layer.weight.clone()
    layer.weight.data += torch.zeros(32, 64)
    assert torch.equal(layer.weight, before)
    _, other = quantized_linear(64, 32, "float")
    wanted = other.weight.clone()
    layer.weight.data.copy_(wanted)
    thinbit.quantize(other, scheme)
    assert relative(layer.weight, wanted) <= relative(other.weight, wanted)


@pytest.mark.filterwarnings("error")
def test_a_change_that_rounding_loses_is_told_and_a_bad_one_changes_nothing():
    _, layer = quantized_linear(64, 32, "int4:g32")
    with pytest.warns(UserWarning, match="Keep the adapter unmerged"):
        layer.weight.data -= 1e-4 * torch.randn(32, 64)
    before = snapshot(layer)
    for values, words in ((torch.full((32, 64), torch.nan), "NaN"), (torch.ones(64, 32), "shape")):
        with pytest.raises(thinbit.ThinbitError, match=words):
            layer.weight.data = values
    assert snapshot(layer) == before


def test_tying_again_changes_nothing():
    model, batch = tiny("llama"), batch_for("llama")
    thinbit.quantize(model, "int8")
    other = copy.deepcopy(model)
    model.tie_weights()
    assert torch.equal(model(**batch).logits, other(**batch).logits)


def test_a_quantized_layer_that_peft_would_train_whole_says_that_it_stays_frozen():
    thinbit.quantize(model := tiny("llama", tie_word_embeddings=False), "int8")
    with pytest.warns(UserWarning, match="stays frozen"):
        adapted(model, modules_to_save=["lm_head"])
