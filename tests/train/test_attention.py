import functools
import itertools

import pytest
import torch
import training_cases as cases
import transformers as hf
from families import build
from hypothesis import given
from hypothesis import strategies as st
from training_reference import BATCHES, assert_near, gradients
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

import thinbit
from thinbit.kernels.attention import training_reference as reference
from thinbit.train import attention
from thinbit.train.sequences import starts_in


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
        monkeypatch.setattr(attention, "own_kernels_win", lambda mixer, *_: not mixer.qk_norms)
        monkeypatch.setattr(reference, "attention", lambda *passed: (seen.append(passed[3]), stock(*passed)))
        return seen

    return start


@pytest.mark.parametrize(("family", "use_cache"), [("llama3", False), ("smollm2", True)])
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
    wrapper = functools.wraps(stock)(lambda *passed, **options: wrapped.append(name) or stock(*passed, **options))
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


@pytest.fixture
def vendor_calls(monkeypatch):
    """Like `calls`, for FlashAttention."""

    def start():
        seen, stock = [], reference.vendor_attention
        monkeypatch.setattr(attention, "flash_takes", lambda *_: True)
        monkeypatch.setattr(reference, "vendor_attention", lambda *passed: (seen.append(passed[1]), stock(*passed))[1])
        return seen

    return start


@pytest.mark.parametrize("family", ["qwen3", "mistral", "gemma3"])
@pytest.mark.parametrize("batch", BATCHES)
def test_padded_packed_and_windowed_batches_give_the_step_of_their_masks(vendor_calls, family, batch):
    model, ids = converted(family)
    arguments = BATCHES[batch](ids)
    expected, seen = gradients(model, ids, **arguments), vendor_calls()
    assert_near(gradients(model, ids, **arguments), expected, 0.03)
    assert seen


@given(data=st.data(), length=st.integers(1, 12), window=st.none() | st.integers(2, 6))
def test_sequences_are_read_from_a_mask_only_if_it_is_just_that(data, length, window):
    starts = sorted({0, *data.draw(st.sets(st.integers(0, length - 1)))})
    mask = torch.zeros(1, 1, length, length, dtype=torch.bool)
    for start, end in itertools.pairwise([*starts, length]):
        for query in range(start, end):
            mask[0, 0, query, max(start, query + 1 - (window or length)) : query + 1] = True
    assert starts_in(mask, 2, length, window) == [*starts, *(length + start for start in starts)]
    query, key = data.draw(st.tuples(*[st.integers(0, length - 1)] * 2))
    if key not in (query, query - 1):
        mask[0, 0, query, key] ^= True
        assert starts_in(mask, 2, length, window) is None


@pytest.mark.parametrize("case", ["hole", "labelled padding", "padding predicts", "hidden states", "no diagonal"])
def test_a_mask_is_left_to_the_model_if_its_padding_could_count(vendor_calls, case):
    (model, ids), place = converted(), torch.arange(19).expand(2, 19)
    arguments = {
        "hole": {"attention_mask": place != 7, "labels": ids.masked_fill((place == 7) | (place == 8), -100)},
        "labelled padding": {"attention_mask": place < 12},
        "padding predicts": {"attention_mask": place > 3, "labels": ids.masked_fill(place <= 3, -100)},
        "hidden states": BATCHES["right padding"](ids) | {"output_hidden_states": True},
        "no diagonal": {"attention_mask": torch.ones(2, 1, 19, 19, dtype=torch.bool).tril(-1)},
    }[case]
    expected, seen = gradients(model, ids, **arguments), vendor_calls()
    assert_near(gradients(model, ids, **arguments), expected, 0)
    assert not seen


@pytest.mark.parametrize("kernel", ["thinbit", "vendor"])
def test_gradients_flow_back_through_a_cache(calls, vendor_calls, kernel):
    def step():
        model.zero_grad()
        cache = model(ids[:, :10], use_cache=True).to_tuple()[1]
        model(ids[:, 10:], None, None, cache, labels=ids[:, 10:]).loss.backward()
        return {name: each.grad for name, each in model.named_parameters()}

    model, ids = converted()
    expected, seen = step(), (calls if kernel == "thinbit" else vendor_calls)()
    assert_near(step(), expected, 0.03)
    assert seen
