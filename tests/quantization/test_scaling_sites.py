"""Blocks in which a fold looks possible, and would change the function."""

import copy
import gc

import pytest
import torch
import transformers
from support import batch_for, relative, tiny
from torch import nn

import thinbit

SIZES = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "vocab_size": 99}


def built(kind, **settings):
    config = transformers.AutoConfig.for_model(kind, **SIZES | settings)
    return transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)


def errors_with_and_without_folds(plain, batch, **options):
    errors = []
    for fold in (True, False):
        model = copy.deepcopy(plain)
        thinbit.quantize(model, "int8:g32", calibration=[batch], fold=fold, **options)
        errors.append(relative(model(batch)[0], plain(batch)[0]))
    return errors


class Mixer(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.linear = nn.LayerNorm(32), nn.Linear(32, 32)
        self.norm.weight.data[:4] = 30

    def forward(self, x):
        return x + self.linear(y := self.norm(x)) + y


def test_one_loud_token_does_not_hide_a_second_reader():
    plain, x = Mixer().requires_grad_(False), torch.randn(2, 99, 32)
    x[1, 0] *= 1e6
    folded, apart = errors_with_and_without_folds(plain, x)
    assert folded == apart


def test_experts_that_read_the_same_norm_as_a_shared_one_keep_their_input():
    moe = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "num_key_value_heads": 4}
    plain = built("qwen2_moe", shared_expert_intermediate_size=32, **moe)
    plain.model.embed_tokens.weight[:, :2] = 1000
    model = copy.deepcopy(plain)
    thinbit.quantize(model, "int8", calibration=[torch.randint(99, (4, 32))])
    name = "model.layers.0.post_attention_layernorm.weight"
    assert torch.equal(model.get_parameter(name), plain.get_parameter(name))


class Clamped(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(32, 32, bias=False), nn.Linear(32, 32)
        self.first.weight.data[:4] *= 0.8
        self.second.weight.data[:, 4:] /= 100

    def forward(self, x):
        return self.second(self.first(x).clamp(-5, 5))


def test_scale_that_would_reach_a_clamp_is_not_folded():
    folded, apart = errors_with_and_without_folds(Clamped().requires_grad_(False), torch.randn(2, 99, 32))
    assert folded < 1.2 * apart


class Writer(Mixer):
    def forward(self, x, shared):
        shared.append(y := self.norm(x))
        return x + self.linear(y) + sum(shared[:-1])


class Sharing(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks, self.head = nn.ModuleList(Writer() for _ in range(3)), nn.Linear(32, 32)

    def hidden(self, x):
        shared = []
        for block in self.blocks:
            x = block(x, shared)
        return x

    def forward(self, x):
        return self.head(self.hidden(x))


@pytest.mark.parametrize("device", [None, "cpu", "cpu:0"])
def test_what_a_block_writes_into_its_arguments_reaches_the_later_ones(device):
    model, x = Sharing().requires_grad_(False), torch.randn(2, 99, 32)
    plain = copy.deepcopy(model)
    thinbit.quantize(plain.head, "int8", calibration=[plain.hidden(x)])
    thinbit.quantize(model, "int8", calibration=[x], device=device)
    assert relative(model(x), plain(x)) < 0.02 and torch.equal(model.head.codes, plain.head.codes)


def test_attention_weights_that_blocks_return_are_not_held():
    model, held = built("bloom", num_hidden_layers=8), []

    def count(*_):
        tensors = [each for each in gc.get_objects() if type(each) is torch.Tensor]
        held.append(sum(each.shape == (1, 4, 37, 37) and each.stride(-1) > 0 for each in tensors))

    model.transformer.ln_f.register_forward_pre_hook(count)
    thinbit.quantize(model, "int8", calibration=[torch.randint(99, (1, 37))], fold=False)
    assert 0 < max(held) < 5


def test_decoder_padding_does_not_drop_encoder_tokens():
    ids, mask = torch.randint(2, 50, (4, 8)), torch.tensor([[1, 1, 0, 0, 0, 0, 0, 0]] * 4)
    batch = {"input_ids": ids, "decoder_input_ids": ids, "decoder_attention_mask": mask}
    assert "on 32 tokens" in thinbit.quantize(tiny("t5"), "int8", calibration=[batch]).notes[0]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_default_dtype_and_device_change_nothing(dtype):
    plain, batch = tiny("llama"), batch_for("llama", 8)
    model = copy.deepcopy(plain)
    torch.set_default_dtype(dtype)
    try:
        with torch.device("meta"):
            plan = thinbit.quantize(model, "int4", calibration=[batch])
    finally:
        torch.set_default_dtype(torch.float32)
    thinbit.quantize(plain, "int4", calibration=[batch])
    assert torch.equal(model(**batch).logits, plain(**batch).logits) and "--no-fold" in plan.notes[1]
