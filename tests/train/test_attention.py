import pytest
import torch
import training_cases as cases
import transformers as hf
from families import build
from training_reference import assert_near, gradients

import thinbit
from thinbit.kernels.training import plain
from thinbit.train import attention


def test_the_plain_twin_matches_float64():
    cases.check_attention(plain, 2, 37, 6, 2, torch.float32, "cpu", angles_by_row=True, size=16)


def converted(family="smollm2", **options):
    model = build(family, num_hidden_layers=1, **options).train()
    thinbit.train.convert(model, "mxfp8")
    return model, torch.randint(320, (2, 19))


@pytest.fixture
def calls(monkeypatch):
    """Gives a function that switches the plain twin on in place of the kernels, and returns a list of its calls."""

    def start():
        seen, stock = [], plain.attention
        monkeypatch.setattr(attention, "_gains", lambda *_: True)
        monkeypatch.setattr(plain, "attention", lambda *given: (seen.append(given[3]), stock(*given)))
        return seen

    return start


@pytest.mark.parametrize(("family", "use_cache"), [("llama3", False), ("qwen3", True)])
def test_it_gives_the_step_of_transformers_attention(calls, family, use_cache):
    model, ids = converted(family, use_cache=use_cache)
    expected, seen = gradients(model, ids), calls()
    assert_near(gradients(model, ids), expected, 0.02)
    assert len(seen) == 1


@pytest.mark.parametrize("case", ["padding", "packing", "window", "dropout", "eager", "both ways", "cache"])
def test_anything_but_plain_causal_attention_is_left_to_the_model(calls, case):
    options = {"dropout": {"attention_dropout": 0.1}, "eager": {"attn_implementation": "eager"}}.get(case, {})
    model, ids = converted("mistral" if case == "window" else "smollm2", **options)
    arguments = {
        "padding": {"attention_mask": (torch.arange(19) > 3).expand(2, 19)},
        "packing": {"position_ids": torch.arange(19).expand(2, 19) % 10, "use_cache": False},
        "both ways": {"is_causal": False},
    }.get(case, {})
    if case == "cache":
        arguments["past_key_values"] = hf.DynamicCache(config=model.config)
        model(ids, **arguments)
    seen = calls()
    assert model(ids, **arguments).logits.isfinite().all() and not seen


def test_a_compiled_block_takes_it(calls):
    torch._dynamo.reset()
    (model, ids), seen = converted(use_cache=False), calls()
    expected = gradients(model, ids)
    model.model.layers[0].compile(backend="aot_eager", fullgraph=True, dynamic=True)
    assert_near(gradients(model, ids), expected, 1e-5)
    assert len(seen) == 2
