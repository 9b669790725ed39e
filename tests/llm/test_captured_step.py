"""The step of a model without a reader. On a CPU it runs as it is, neither compiled nor captured."""

import pytest
import torch
import transformers as hf
from families import WITHOUT_READER, own_logits, random_prompts, with_lora, without_reader

import thinbit
from thinbit.llm.captured_step import CapturedStep, signature
from thinbit.llm.sampling import Request, Sampling
from thinbit.models.decoder import UnsupportedError

pytestmark = pytest.mark.usefixtures("no_gradients")


@pytest.fixture
def no_gradients():
    with torch.no_grad():
        yield


def request_for(prompts, emit=None):
    return Request(prompts=prompts, new_tokens=9, sampling=Sampling(), emit=emit)


@pytest.mark.parametrize("lengths", [(5,), (12, 2, 7)])
@pytest.mark.parametrize("kind", WITHOUT_READER)
def test_every_row_of_every_request_gets_the_logits_of_its_prompt_alone(kind, lengths):
    model = without_reader(kind)
    step = CapturedStep(model, request_for(random_prompts(*lengths)))
    for prompts in (random_prompts(*lengths), random_prompts(*lengths[::-1])):
        steps = []
        step.generate(model, request_for(prompts, lambda tokens, steps=steps: steps.append(tokens) or len(steps) < 9))
        for prompt, tokens, logits in zip(prompts, zip(*steps, strict=True), step.logits, strict=True):
            expected = own_logits(model, [*prompt, *tokens[:-1]], 9)
            assert expected.argmax(1).tolist() == list(tokens)
            torch.testing.assert_close(logits, expected[-1], rtol=1e-3, atol=1e-3)


def test_state_that_a_replay_would_miss_is_refused(monkeypatch):
    model, stock = without_reader("gpt2"), hf.cache_utils.StaticLayer.update

    def counting(self, *arguments, **options):
        self.calls = getattr(self, "calls", 0) + 1
        return stock(self, *arguments, **options)

    def rebinding(self, *arguments, **options):
        stock(self, *arguments, **options)
        self.keys = self.keys.clone()
        return self.keys, self.values

    for update in (counting, rebinding):
        monkeypatch.setattr(hf.cache_utils.StaticLayer, "update", update)
        with pytest.raises(UnsupportedError, match="state in Python"):
            CapturedStep(model, request_for([[1]]))


def test_a_class_that_does_not_declare_a_static_step_keeps_its_sliding_layers(monkeypatch):
    config = hf.AutoConfig.for_model("lfm2", **WITHOUT_READER["lfm2"])
    model, stock = hf.AutoModelForCausalLM.from_config(config).eval(), hf.StaticCache.__init__

    def with_window(self, **options):
        stock(self, **options)
        self.layers[1] = hf.cache_utils.StaticSlidingWindowLayer(max_cache_len=256, sliding_window=8)

    monkeypatch.setattr(hf.StaticCache, "__init__", with_window)
    monkeypatch.setattr(model, "_can_compile_fullgraph", False)
    with pytest.raises(UnsupportedError, match="state in Python"):
        CapturedStep(model, request_for([[1]]))


def test_the_signature_follows_weights_adapters_and_hooks():
    model, request = with_lora(without_reader("cohere2")), request_for([[1]])
    first = signature(model, request)
    assert signature(model, request_for([[1, 2, 3]])) == first != signature(model, request_for([[1], [2]]))
    with model.disable_adapter():
        assert signature(model, request) != first
    thinbit.quantize(model, "int8")
    assert signature(model, request) != first
    model.lm_head.register_forward_hook(lambda *_: None)
    with pytest.raises(UnsupportedError, match="has a hook"):
        CapturedStep(model, request)


def test_an_adapter_that_pefts_wrapper_turns_on_is_refused():
    model = with_lora(without_reader("cohere2"), alora_invocation_tokens=[4], task_type="CAUSAL_LM")
    with pytest.raises(UnsupportedError, match="token by token"):
        signature(model, request_for([[1, 4, 2]]))
