import copy
import io

import peft
import pytest
import torch
import training_cases as cases
import transformers as hf
from families import build
from support import relative
from torch import nn
from training_reference import assert_near, emulate, gradients, with_lora

import thinbit
from thinbit.kernels.gemm.lora import training_reference as reference
from thinbit.kernels.quantize import training_reference
from thinbit.nn import frozen
from thinbit.nn.frozen import FrozenLinear
from thinbit.nn.layers import QuantLinear

pytestmark = pytest.mark.filterwarnings("error:thinbit")
IDS = torch.arange(7, 7 + 2 * 24 * 5, 5).view(2, 24)


def block_bytes(model):
    return sum(each.nbytes for name, each in model.named_parameters() if ".layers." in name and "lora_" not in name)


@pytest.mark.parametrize("name", ["fp8:tensor", "fp8", "mxfp8:ceil"])
def test_the_reference_matches_float64(name):
    cases.check_lora(reference, name, 70, 96, 8, "cpu", 0.25)


def test_the_reference_transposes_stored_codes_under_one_scale():
    cases.check_transpose(training_reference, [32, 16], 48, "cpu")


@pytest.mark.parametrize(
    ("family", "base", "targets", "recipe"),
    [
        ("qwen2", None, "all-linear", "fp8"),
        ("qwen3", None, ["v_proj", "up_proj"], "fp8:row"),
        ("smollm2", None, "all-linear", "mxfp8"),
        ("smollm2", "int4:g32", "all-linear", "fp8:row"),
        ("qwen3", "fp8+fp8", ["q_proj", "down_proj"], "fp8:row"),
    ],
)
def test_gradients_are_those_of_peft_with_rounded_products(family, base, targets, recipe):
    model = build(family, num_hidden_layers=1)
    if base:
        thinbit.quantize(model, base)
    model = with_lora(model, targets=targets)
    plan = thinbit.train.convert(model, recipe, min_features=0)
    assert plan.notes[0].startswith("Fused 1 of 1") and model(input_ids=IDS, labels=IDS).logits is None
    in_float = copy.deepcopy(model)
    for layer in (each for each in in_float.modules() if isinstance(each, FrozenLinear)):
        layer.float_weight = layer.encoded().decode()
    thinbit.train.convert(in_float, "bf16")
    emulate(thinbit.dequantize(in_float), recipe, stored=base != "int4:g32" and recipe != "mxfp8")
    assert_near(gradients(model, IDS), gradients(in_float, IDS), 0.15 if recipe == "fp8" else 0.1)


def test_dropout_is_one_mask_in_both_passes_and_off_in_evaluation(monkeypatch):
    """peft's own dropout is given the masks that the fused block drew."""
    model = with_lora(build("smollm2", num_hidden_layers=1), 0.5, ["q_proj", "down_proj"])
    in_float, seeds, stock = copy.deepcopy(model), [], reference.shrink
    thinbit.train.convert(model, "mxfp8")
    monkeypatch.setattr(reference, "shrink", lambda *given, **rest: (seeds.append(given[3]), stock(*given, **rest)))
    found = gradients(model, IDS)
    for module, dropout in zip([m for m in in_float.modules() if type(m) is nn.Dropout], seeds, strict=False):
        module.forward = lambda x, dropout=dropout: reference._drop(x, dropout) * 2
    assert_near(found, gradients(emulate(in_float, "mxfp8"), IDS), 0.1)
    assert not torch.equal(model(IDS).logits, model(IDS).logits)
    assert torch.equal(model.eval()(IDS).logits, model(IDS).logits)


def test_the_frozen_base_is_stored_once_in_fp8_unless_refused():
    model = with_lora(build("smollm2").bfloat16(), targets=["q_proj"])
    before, state = block_bytes(model), copy.deepcopy(model.state_dict())
    thinbit.train.convert(model, "fp8", min_features=0, quantize_frozen=False)
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    for _ in range(2):
        plan = thinbit.train.convert(model, "fp8", min_features=0)
        assert 0.5 * before < block_bytes(model) < 0.52 * before
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert any("2 blocks are now stored in FP8" in note for note in plan.notes)
    thinbit.train.convert(model, "bf16")
    assert list(model.state_dict()) == list(state) and not any(isinstance(m, QuantLinear) for m in model.modules())
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert {name for name, each in model.named_parameters() if each.requires_grad} == {n for n in state if "lora_" in n}


@pytest.mark.parametrize("end", ["merge_and_unload", "unload"])
def test_what_is_merged_and_saved_is_what_it_would_be_in_float(tmp_path, end):
    """One adapter comes after the conversion, on a layer that had none."""
    model = with_lora(build("smollm2"), targets=["down_proj"]).eval()
    in_float, results = copy.deepcopy(model), []
    thinbit.train.convert(model, "fp8", min_features=0)
    for index, each in enumerate((model, in_float)):
        torch.manual_seed(0)
        each.add_adapter("later", peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False))
        each.base_model.set_adapter(["default", "later"])
        getattr(each, end)().save_pretrained(tmp_path / str(index))
        results.append(hf.AutoModelForCausalLM.from_pretrained(tmp_path / str(index)).state_dict())
    torch.testing.assert_close(*results, rtol=0, atol=0)
    thinbit.save(model.get_base_model(), tmp_path / "ours")
    torch.testing.assert_close(thinbit.load(tmp_path / "ours").state_dict(), results[1], rtol=0, atol=0)


def test_a_float_state_loads_into_the_stored_base():
    model, other = (with_lora(build("smollm2")).eval() for _ in range(2))
    state = copy.deepcopy(other.state_dict())
    for each in (model, other):
        thinbit.train.convert(each, "fp8", min_features=0)
    model.load_state_dict(state)
    assert torch.equal(model(IDS).logits, other(IDS).logits)
    with pytest.raises(RuntimeError, match="expected floats of shape"):
        model.load_state_dict({name: each[:1] for name, each in state.items()})


def test_disabled_added_and_pickled_adapters():
    model = with_lora(build("smollm2"))
    thinbit.train.convert(model, "fp8", min_features=0)
    adapted, file = model(IDS).logits, io.BytesIO()
    with model.disable_adapter():
        plain = model(IDS).logits
    model.add_adapter("new", peft.LoraConfig(target_modules=["k_proj"]))
    model.set_adapter("new")
    assert torch.equal(model(IDS).logits, plain) and relative(plain, adapted) > 0.1
    assert all(".new." in name for name in gradients(model, IDS).keys() - {"loss"})
    model.set_adapter("default")
    torch.save(model, file)
    assert torch.equal(torch.load(io.BytesIO(file.getvalue()), weights_only=False)(IDS).logits, adapted)


def test_dora_is_not_fused_and_the_plan_says_so():
    model = peft.get_peft_model(build("smollm2"), peft.LoraConfig(use_dora=True, target_modules=["q_proj"])).train()
    before, plan = block_bytes(model), thinbit.train.convert(model, "fp8", min_features=0)
    assert plan.notes[0].startswith("Not fused in 2 of 2") and block_bytes(model) == before
    assert all(each.isfinite().all() for each in gradients(model, IDS).values())


def test_a_block_with_adapters_compiles_to_one_graph():
    torch._dynamo.reset()
    model = with_lora(build("smollm2", num_hidden_layers=1, use_cache=False), targets=["k_proj", "o_proj"])
    thinbit.train.convert(model, "fp8", min_features=0)
    expected = gradients(model, IDS)
    model.get_base_model().model.layers[0].compile(backend="aot_eager", fullgraph=True)
    assert_near(gradients(model, IDS), expected, 1e-5)


def test_trainer_learns_as_in_float(tmp_path):
    data, losses = [{"input_ids": row, "labels": row} for row in IDS], []
    for recipe in ("bf16", "fp8"):
        torch.manual_seed(0)
        model = with_lora(build("smollm2", num_hidden_layers=1))
        thinbit.train.convert(model, recipe, min_features=0)
        settings = {"max_steps": 8, "use_cpu": True, "learning_rate": 5e-3, "logging_steps": 1, "save_steps": 8}
        trainer = hf.Trainer(model, hf.TrainingArguments(tmp_path / recipe, **settings), train_dataset=data)
        trainer.train()
        losses.append([row["loss"] for row in trainer.state.log_history if "loss" in row])
    assert losses[0][-1] < 0.8 * losses[0][0] and losses[1] == pytest.approx(losses[0], rel=0.03)
    assert (tmp_path / "fp8/checkpoint-8/adapter_model.safetensors").is_file()


def test_running_out_of_memory_leaves_the_base_whole(monkeypatch):
    model, turns, stock = with_lora(build("qwen3")), iter(range(5)), frozen.store
    before = copy.deepcopy(dict(model.named_parameters()))

    def store(*given):
        if next(turns, None) is None:
            raise torch.OutOfMemoryError
        return stock(*given)

    monkeypatch.setattr(frozen, "store", store)
    with pytest.raises(thinbit.ThinbitError, match=r"k_proj.*out of memory"):
        thinbit.train.convert(model, "fp8", min_features=0)
    assert not any(isinstance(each, FrozenLinear) for each in model.modules())
    torch.testing.assert_close(dict(model.named_parameters()), before, rtol=0, atol=0)
