import functools

import pytest
import torch
import training_cases as cases
import transformers as hf
from families import build
from training_reference import assert_near, gradients
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

import thinbit
from thinbit.kernels.attention import training_reference as reference
from thinbit.train import attention


def test_the_reference_matches_float64():
    cases.check_attention(reference, 2, 37, 6, 2, torch.float32, "cpu", angles_by_row=True, size=16)


def converted(family="smollm2", **options):
    model = build(family, num_hidden_layers=1, **options).train()
    thinbit.train.convert(model, "mxfp8")
    return model, torch.randint(320, (2, 19))


@pytest.fixture
def calls(monkeypatch):
    """Gives a function that switches the reference on in place of the kernels, and returns a list of its calls."""

    def start():
        seen, stock = [], reference.attention
        monkeypatch.setattr(attention, "_kernels_win", lambda *_: True)
        monkeypatch.setattr(reference, "attention", lambda *given: (seen.append(given[3]), stock(*given)))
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


@pytest.mark.parametrize("owner", ["transformers", "torch"])
def test_a_wrapper_around_sdpa_is_called(calls, monkeypatch, owner):
    """torch's `context_parallel` reaches the keys of other ranks by replacing its function."""
    (model, ids), seen, wrapped = converted(), calls(), []
    functions = {"transformers": ALL_ATTENTION_FUNCTIONS._global_mapping, "torch": vars(torch.nn.functional)}[owner]
    name = "sdpa" if owner == "transformers" else "scaled_dot_product_attention"
    stock = functions[name]
    wrapper = functools.wraps(stock)(lambda *given, **options: wrapped.append(name) or stock(*given, **options))
    monkeypatch.setitem(functions, name, wrapper)
    model(ids)
    assert wrapped == [name] and not seen


def test_attention_reads_what_the_cache_returns(calls):
    class Forgetful(hf.DynamicCache):
        def update(self, keys, values, *rest, **options):
            return super().update(keys, values * 0, *rest, **options)

    model, ids = converted()
    calls()
    found = model(ids, None, None, Forgetful(config=model.config)).logits
    model.model.layers[0].self_attn.v_proj.weight.data.zero_()
    assert torch.equal(found, model(ids).logits)


def test_continuous_batching_gives_the_tokens_of_generate():
    model, prompts = converted()[0].eval(), [[1, 2, 3, 4], [5, 6, 7]]
    settings = hf.GenerationConfig(max_new_tokens=3, do_sample=False, eos_token_id=-1)
    expected = [model.generate(torch.tensor([each]), settings)[0, -3:].tolist() for each in prompts]
    sizes = hf.ContinuousBatchingConfig(num_blocks=8, max_batch_tokens=32)
    results = model.generate_batch(prompts, settings, continuous_batching_config=sizes, progress_bar=False)
    assert [each.generated_tokens for each in results.values()] == expected


@pytest.mark.parametrize("scaling", [0.3, 0.0, -0.3, None])
def test_the_kernels_take_only_a_positive_scaling(calls, scaling):
    """They mask a score with -inf before they scale it."""
    model, ids = converted()
    model.model.layers[0].self_attn.scaling = scaling
    seen = calls()
    model(ids)
    assert [heads.scale for heads in seen] == ([0.3] if scaling == 0.3 else [])


def test_angles_for_another_batch_size_are_refused_as_in_transformers():
    model, x = converted()[0].model, torch.randn(4, 5, 192)
    angles = model.rotary_emb(x, torch.arange(10).view(2, 5))
    with pytest.warns(UserWarning, match="RoPE angles"), pytest.raises(RuntimeError, match="must match"):
        model.layers[0](x, position_embeddings=angles)


def test_a_replaced_rope_function_is_called(monkeypatch):
    (model, ids), seen = converted(), []
    monkeypatch.setattr(hf.models.llama.modeling_llama, "apply_rotary_pos_emb", lambda *x: seen.append(1) or x[:2])
    with pytest.warns(UserWarning, match="apply_rotary_pos_emb"):
        model(ids)
    assert seen == [1]


def test_a_compiled_block_takes_it(calls):
    torch._dynamo.reset()
    (model, ids), seen = converted(use_cache=False), calls()
    expected = gradients(model, ids)
    model.model.layers[0].compile(backend="aot_eager", fullgraph=True, dynamic=True)
    assert_near(gradients(model, ids), expected, 1e-5)
    assert len(seen) == 2
