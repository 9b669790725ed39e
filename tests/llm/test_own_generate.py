"""An optimized model's own `generate`, against the same model's before."""

import copy
import gc
import warnings
import weakref

import pytest
import torch
import transformers as hf
from families import build, vision_language, with_lora, without_reader
from support import save_with_tokenizer

import thinbit
from thinbit.llm import own_generate
from thinbit.llm.generator import SlowLoopWarning

IDS = torch.tensor([[0, 0, 0, 7, 8, 9], [11, 12, 13, 14, 15, 16], [0, 21, 22, 23, 24, 25]])
BATCH = {"input_ids": IDS, "attention_mask": (IDS != 0).long(), "pad_token_id": 0, "max_new_tokens": 10}
ONE = {"input_ids": IDS[1:2], "pad_token_id": 0, "max_new_tokens": 10}


@pytest.fixture(scope="module")
def stock():
    torch.manual_seed(0)
    return build("biases")


@pytest.fixture(scope="module")
def shared(stock):
    model = copy.deepcopy(stock)
    assert own_generate.attach(model) == ["generate and pipeline run the fused loop."]
    return model


@pytest.fixture
def fast(shared):
    with warnings.catch_warnings(action="error", category=SlowLoopWarning):
        yield shared


class Recorder:
    def __init__(self):
        self.events = []

    def put(self, value):
        self.events.append(value.tolist())

    def end(self):
        self.events.append("end")


class StopsRowsInTurn(hf.StoppingCriteria):
    def __call__(self, ids, scores):
        return ids.shape[1] >= 8 + torch.arange(len(ids))


def test_no_module_of_the_model_is_called(fast, monkeypatch):
    monkeypatch.setattr(hf.GenerationMixin, "_update_model_kwargs_for_generation", None)
    assert fast.generate(**BATCH).shape == (3, 16)


@pytest.mark.parametrize("ends", [False, True])
@pytest.mark.parametrize("criteria", [[], [StopsRowsInTurn()]])
def test_rows_end_pad_and_stream_as_in_transformers(stock, fast, ends, criteria):
    free = stock.generate(**BATCH)
    options = BATCH | {"stopping_criteria": hf.StoppingCriteriaList(criteria)}
    options |= {"eos_token_id": [int(free[0, 8]), int(free[1, 11]), 9999]} if ends else {}
    expected, found = Recorder(), Recorder()
    assert torch.equal(fast.generate(**options, streamer=found), stock.generate(**options, streamer=expected))
    assert found.events == expected.events


@pytest.mark.parametrize(
    "options",
    [
        BATCH | {"repetition_penalty": 1.7},
        BATCH | {"no_repeat_ngram_size": 1, "suppress_tokens": list(range(100))},
        BATCH | {"min_new_tokens": 10, "eos_token_id": list(range(200))},
        ONE | {"min_new_tokens": 4, "eos_token_id": list(range(310))},
        ONE | {"prefix_allowed_tokens_fn": lambda row, ids: [len(ids), 50 + len(ids)]},
        BATCH | {"do_sample": True, "top_k": 1, "temperature": 0.7, "num_return_sequences": 2},
        BATCH | {"do_sample": True, "min_p": 1.0},
        {"inputs": IDS[1:2], "generation_config": hf.GenerationConfig(max_length=9, pad_token_id=0)},
    ],
)
def test_options_give_the_tokens_of_transformers(stock, fast, options):
    assert torch.equal(fast.generate(**options), stock.generate(**options))


@pytest.mark.parametrize(("inputs", "minimum"), [(BATCH, 10), (ONE, 7), (ONE, 3)])
def test_an_end_token_before_the_minimum_length_is_replaced(stock, fast, inputs, minimum):
    options = inputs | {"min_new_tokens": minimum, "eos_token_id": int(stock.generate(**inputs)[0, 10])}
    expected, found = Recorder(), Recorder()
    assert torch.equal(fast.generate(**options, streamer=found), stock.generate(**options, streamer=expected))
    assert found.events == expected.events


def test_sampling_follows_the_global_seed(fast):
    def sample(seed):
        torch.manual_seed(seed)
        return fast.generate(**BATCH, do_sample=True, top_p=0.9).tolist()

    assert sample(1) == sample(1) != sample(2)


def test_scores_and_logits_are_returned(stock, fast):
    options = ONE | {"return_dict_in_generate": True, "output_scores": True, "output_logits": True}
    found, expected = (model.generate(**options, repetition_penalty=1.5) for model in (fast, stock))
    assert found.keys() == expected.keys() and torch.equal(found.sequences, expected.sequences)
    torch.testing.assert_close((found.scores, found.logits), (expected.scores, expected.logits), atol=1e-3, rtol=0)


def test_the_returned_cache_holds_the_keys_of_transformers(stock, fast):
    found, expected = (model.generate(**BATCH, return_dict_in_generate=True) for model in (fast, stock))
    assert found.keys() == expected.keys()
    found, expected = (copy.deepcopy(each[-1]) for each in (found, expected))
    assert type(found) is type(expected) and found.get_seq_length() == 15
    torch.testing.assert_close(found.layers[1].keys[:, :, 3:], expected.layers[1].keys[:, :, 3:], atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (lambda: BATCH | {"num_beams": 2}, "num_beams"),
        (lambda: ONE | {"prompt_lookup_num_tokens": 2}, "prompt_lookup_num_tokens"),
        (lambda: ONE | {"past_key_values": hf.DynamicCache()}, "past_key_values"),
        (lambda: BATCH | {"attention_mask": (IDS != 0).long().flip(1)}, "attention_mask"),
        (lambda: BATCH | {"prefix_allowed_tokens_fn": lambda row, ids: [row + 1]}, "PrefixConstrained"),
        (lambda: {"inputs_embeds": torch.ones(1, 3, 128), "max_new_tokens": 3}, "inputs_embeds"),
    ],
)
def test_another_option_is_named_once_and_still_works(stock, shared, options, cause):
    with pytest.warns(SlowLoopWarning, match=cause) as told:
        for _ in range(2):
            assert torch.equal(shared.generate(**options()), stock.generate(**options()))
    assert sum(each.category is SlowLoopWarning for each in told) == 1


def test_a_pipeline_with_stop_strings_gives_the_same_text_after_optimize(stock, fast, tmp_path, monkeypatch):
    model = copy.deepcopy(stock)
    save_with_tokenizer(model, tmp_path)
    tokenizer = hf.AutoTokenizer.from_pretrained(tmp_path)
    pipeline = hf.pipeline("text-generation", model=model, tokenizer=tokenizer)
    options = {
        "max_new_tokens": 24,
        "do_sample": False,
        "return_full_text": False,
    }
    options["suppress_tokens"] = [0, *range(95, 320)]  # leaves printable ASCII
    whole = pipeline("A fox", **options)[0]["generated_text"]
    options |= {"stop_strings": [whole[5:7]], "tokenizer": tokenizer}
    expected = pipeline("A fox", **options)
    assert "fused loop" in str(thinbit.optimize(model))
    monkeypatch.setattr(hf.GenerationMixin, "_update_model_kwargs_for_generation", None)
    assert pipeline("A fox", **options) == expected and len(expected[0]["generated_text"]) < len(whole)


def test_a_model_without_a_reader_says_so():
    model = without_reader("gpt2")
    expected = model.generate(**ONE)
    assert "no reader" in own_generate.attach(model)[0]
    with pytest.warns(SlowLoopWarning, match="no reader for GPT2"):
        assert torch.equal(model.generate(**ONE), expected)


def test_a_later_lora_and_an_image_stay_in_the_loop(stock, fast):
    adapted = with_lora(copy.deepcopy(fast))
    found = adapted.generate(**BATCH)
    own_generate.detach(adapted.get_base_model())
    assert torch.equal(found, adapted.generate(**BATCH)) and not torch.equal(found, stock.generate(**BATCH))

    model, inputs = vision_language("gemma3")
    expected = model.generate(**inputs, max_new_tokens=6)
    own_generate.attach(model)
    assert torch.equal(model.generate(**inputs, max_new_tokens=6), expected)


def test_a_peft_model_takes_the_loop_until_its_cache_would_be_stale(stock, fast, monkeypatch):
    model = with_lora(copy.deepcopy(stock), task_type="CAUSAL_LM")
    expected = model.generate(**ONE)
    assert "fused loop" in str(thinbit.optimize(model))
    monkeypatch.setattr(hf.GenerationMixin, "_update_model_kwargs_for_generation", None)
    output = model.generate(**ONE, return_dict_in_generate=True)
    assert torch.equal(output.sequences, expected)
    with model.disable_adapter(), pytest.raises(thinbit.ThinbitError, match="has changed since"):
        output[-1].get_seq_length()
    with torch.no_grad():
        model.get_input_embeddings().weight.neg_()
    with pytest.raises(thinbit.ThinbitError, match="has changed since"):
        output[-1].get_seq_length()


def test_a_copy_has_its_own_weights_and_del_frees_them(stock, fast):
    twin = copy.deepcopy(fast)
    twin.lm_head.weight.data.neg_()
    assert not torch.equal(twin.generate(**ONE), stock.generate(**ONE))
    weight = weakref.ref(twin.lm_head.weight)
    gc.disable()
    try:
        del twin
        assert weight() is None
    finally:
        gc.enable()
