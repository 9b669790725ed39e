import copy
import gc
import re

import pytest
import torch
from rounding_cases import correlated
from support import batch_for, mlp, relative, snapshot, tiny
from torch import nn

import thinbit
from thinbit import Plan, ThinbitError
from thinbit.nn.plan import Layer


def data(kind):
    return [batch_for(kind, 24) for _ in range(3)]


def with_loud_channels(model):
    """As in trained models, a few channels of each norm are far larger, and their readers' weights smaller."""
    for name, parameter in model.requires_grad_(False).named_parameters():
        if "layernorm" in name:
            parameter[:3] *= 40
        elif re.search("(q|k|v|gate|up)_proj.weight", name):
            parameter[:, :3] /= 40
    return model


def error_of(plain, scheme, kind="llama", **options):
    model, batch = copy.deepcopy(plain), torch.manual_seed(5) and batch_for(kind, 16)
    plan = thinbit.quantize(model, scheme, **options)
    return relative(model(**batch)[0], plain(**batch)[0]), model, plan


@pytest.mark.parametrize(
    ("kind", "folds"),
    [("llama", 8), ("gpt2", 6), ("gemma", 4), ("falcon", 2), ("bert", 2), ("vit", 6), ("t5", 20)],
)
def test_any_architecture_gains_and_folding_keeps_its_function(kind, folds):
    """A block has up to four: two norms, v to o, and a gated or ReLU unit. Norms that feed the residual have none."""
    plain = tiny(kind).requires_grad_(False)
    for parameter in plain.parameters():
        if parameter.dim() == 1:
            parameter += torch.rand_like(parameter) * 0.3
    fine, _, plan = error_of(plain, "int8:g32", kind, calibration=data(kind))
    assert f"with {folds} sets of scales" in plan.notes[0] and "from the start" not in str(plan)
    assert fine < error_of(plain, "int8:g32", kind)[0] * 1.2
    assert error_of(plain, "int4:g32", kind, calibration=data(kind))[0] < error_of(plain, "int4:g32", kind)[0]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("fused", [False, True])
def test_folding_rescues_8_bit_activations_and_is_saved(tmp_path, dtype, fused):
    plain = with_loud_channels(tiny("llama")).to(dtype)
    if fused:
        thinbit.fuse(plain)
    apart, unfolded, _ = error_of(plain, "int8+int8", calibration=data("llama"), fold=False)
    folded, model, _ = error_of(plain, "int8+int8", calibration=data("llama"))
    norm = "model.layers.0.input_layernorm.weight"
    assert folded < 0.4 * apart and torch.equal(unfolded.get_parameter(norm), plain.get_parameter(norm))
    thinbit.save(model, tmp_path / "out")
    loaded, batch = thinbit.load(tmp_path / "out"), batch_for("llama")
    assert torch.equal(loaded(**batch).logits, model(**batch).logits) and Plan.of(loaded).calibrated


def test_a_rare_token_with_one_huge_channel_keeps_its_other_channels():
    """A language model's first token is like this. At plain int8's step, all the others would round to zero."""
    plain, x = nn.Sequential(nn.RMSNorm(256), nn.Linear(256, 64, bias=False)), torch.randn(1024, 256)
    plain.requires_grad_(False)[1].weight[:, 0] = 0
    x[::64, 0], x[1, 1:] = 1000, 0
    model, narrow = copy.deepcopy(plain), copy.deepcopy(plain)
    thinbit.quantize(model, "int8+int8", calibration=[x])
    assert relative(model(x[::64]), plain(x[::64])) < 0.1 and relative(model(x[2:64]), plain(x[2:64])) < 0.02
    thinbit.quantize(narrow, "int4+int8", calibration=[x])
    assert narrow[0].weight[0] > 4 * model[0].weight[0]  # four bits have no range to spare for it


def test_skipped_modules_keep_their_bits_and_float_siblings_their_function():
    plain, skip = with_loud_channels(tiny("llama")), ["*.0.input_layernorm", "*.k_proj", "*.1.mlp"]
    _, model, _ = error_of(plain, "int8", calibration=data("llama"), skip=skip)
    kept = [name for name, _ in plain.named_parameters() if re.search(r"0.input_layernorm|k_proj|1.mlp", name)]
    assert len(kept) == 6 and all(torch.equal(model.get_parameter(n), plain.get_parameter(n)) for n in kept)
    plan = Plan((Layer(name="model.layers.1.self_attn.v_proj", scheme="int8"),))
    error, _, made = error_of(plain, plan, calibration=data("llama"))
    assert "with 1 set" in made.notes[0] and error < 0.01


def test_plan_applied_without_its_data_says_so(tmp_path):
    thinbit.quantize(mlp(16, 16), "int4", calibration=[torch.randn(40, 16)]).save(tmp_path / "plan.json")
    plan = thinbit.quantize(mlp(16, 16), Plan.load(tmp_path / "plan.json"))
    assert "made with calibration" in plan.notes[0] and not plan.calibrated


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.linear, self.calls = nn.LayerNorm(32), nn.Linear(32, 32), 0

    def forward(self, x):
        self.calls += 1
        return x + self.linear(self.norm(x))


class Stack(nn.Module):
    def __init__(self, wiring, depth=6):
        super().__init__()
        self.blocks, self.head, self.wiring = nn.ModuleList(Block() for _ in range(depth)), nn.Linear(32, 32), wiring

    def forward(self, x):
        return self.head(self.wiring(self.blocks, x))


def chain(blocks, x):
    for block in blocks:
        x = block(x)
    return x


def in_place(blocks, x):
    for block in blocks:
        x = block(x).mul_(0.5).add_(1)
    return x


def long_skip(blocks, x):
    early = blocks[0](x)
    return chain(blocks[1:], early) + 3 * early


def summed(blocks, x):
    for block in blocks:
        x = x + block(x)
    return x


def twice(blocks, x):
    return chain(blocks, chain(blocks[:1], x))


@pytest.mark.parametrize("wiring", [chain, in_place, long_skip, summed, twice, torch.inference_mode()(in_place)])
def test_last_layer_is_rounded_from_its_true_input_however_blocks_are_wired(wiring):
    model, batches = Stack(wiring).requires_grad_(False), list(correlated(300, 32).split(100))
    alone = copy.deepcopy(model.head)
    thinbit.quantize(alone, "int4", calibration=[wiring(model.blocks, x) for x in batches])
    plan = thinbit.quantize(model, "int4", calibration=batches, device="cpu")
    assert torch.equal(alone.codes, model.head.codes) and ("from the start" in str(plan)) == (
        wiring not in (chain, summed, twice)
    )


def test_each_block_runs_once_a_batch_and_only_the_latest_outputs_are_held():
    model, held = Stack(chain, 12), []

    def count(*_):
        held.append(sum(type(o) is torch.Tensor and o.shape == (77, 32) and o.stride(0) > 0 for o in gc.get_objects()))

    model.head.register_forward_pre_hook(count)
    thinbit.quantize(model, "int4", calibration=[torch.randn(77, 32) for _ in range(2)], fold=False)
    assert {block.calls for block in model.blocks} == {2} and max(held) < 12


class Rare(Block):
    def __init__(self):
        super().__init__()
        self.rare = nn.Linear(32, 32)

    def forward(self, x):
        return self.linear(y := self.norm(x)) + (self.rare(y) if len(x) == 1 else 0)


def test_branch_that_calibration_never_took_is_not_broken():
    plain, x = Rare(), torch.randn(1, 32)
    plain.norm.weight.data[:4] = 30
    model = copy.deepcopy(plain)
    plan = thinbit.quantize(model, "int8", calibration=[torch.randn(99, 32)])
    assert relative(model(x), plain(x)) < 0.02 and "no input, or only zeros: rare." in str(plan)
    assert "no scales folded" in str(plan)


def test_padding_and_the_form_of_the_data_do_not_count():
    plain, ids = tiny("llama"), batch_for("llama", 8)["input_ids"]
    padded = {"input_ids": nn.functional.pad(ids, (0, 5)), "attention_mask": nn.functional.pad(ids * 0 + 1, (0, 5))}
    for form in ([padded], ids, iter([(ids,)]), lambda model: model(ids)):
        with torch.inference_mode():
            assert "on 96 tokens" in error_of(plain, "int4", calibration=form)[2].notes[0]


@pytest.mark.parametrize(("made", "quantized"), [(True, False), (False, True)])
def test_inference_mode_on_either_side_changes_nothing(made, quantized):
    plain, batches, batch = tiny("llama"), data("llama"), batch_for("llama")
    with torch.inference_mode(made):
        model = copy.deepcopy(plain)
    with torch.inference_mode(quantized):
        thinbit.quantize(model, "int4", calibration=batches)
    thinbit.quantize(plain, "int4", calibration=batches)
    with torch.no_grad():
        assert torch.equal(model(**batch).logits, plain(**batch).logits)


def test_weights_that_wait_on_disk_come_back_the_same(monkeypatch):
    plain, batches = tiny("gpt2"), data("gpt2")
    _, expected, _ = error_of(plain, "nvfp4", "gpt2", calibration=batches)
    monkeypatch.setattr("thinbit.quantization.store.HOST_BYTES", 0)
    assert snapshot(error_of(plain, "nvfp4", "gpt2", calibration=batches)[1]) == snapshot(expected)


def test_ctrl_c_at_any_call_leaves_the_model_and_torch_as_they_were(monkeypatch):
    model, batches, left = Stack(chain, 2), [torch.randn(50, 32)], [0]

    def tick(result=None):
        left[0] -= 1
        if not left[0]:
            raise KeyboardInterrupt
        return result

    model.blocks[1].norm.register_forward_hook(lambda *_: tick())
    store = thinbit.nn.quantize.store
    monkeypatch.setattr("thinbit.nn.quantize.store", lambda *arguments: tick(store(*arguments)))
    before, state = snapshot(model), torch.get_rng_state()
    for fail_at in range(1, 50):
        left[0] = fail_at
        try:
            thinbit.quantize(model, "int4", calibration=batches)
            break
        except KeyboardInterrupt:
            assert snapshot(model) == before
    assert fail_at > 6 and torch.equal(torch.get_rng_state(), state) and model.training


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"calibration": []}, "calibration: is empty"),
        ({"calibration": "text"}, "calibration: expected a list"),
        ({"calibration": [torch.ones(2, 32), torch.ones(2, 3)]}, "calibration[1]: the float model fails"),
        ({"calibration": [torch.ones(2, 32)], "device": "abacus"}, "abacus"),
        ({"device": "cpu"}, "Pass calibration"),
    ],
)
def test_bad_arguments_are_named(options, message):
    model = Stack(chain, 2)
    before = snapshot(model)
    with pytest.raises(ThinbitError, match=re.escape(message)):
        thinbit.quantize(model, "int4", **options)
    assert snapshot(model) == before
