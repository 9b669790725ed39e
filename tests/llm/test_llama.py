import pytest
import torch
import transformers as hf
from support import batch_for, tiny

import thinbit
from thinbit.llm import decode, llama

SIZES = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4}
SIZES |= {"num_key_value_heads": 2, "vocab_size": 320, "initializer_range": 0.2, "max_position_embeddings": 64}
SCALED = {"rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 16}
MODELS = {
    "llama": (hf.LlamaForCausalLM, {"attention_bias": True, "mlp_bias": True, "head_dim": 24}),
    "llama3": (
        hf.LlamaForCausalLM,
        {"rope_parameters": SCALED | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}},
    ),
    "yarn": (hf.Qwen2ForCausalLM, {"rope_parameters": SCALED | {"rope_type": "yarn"}}),
    "mistral": (hf.MistralForCausalLM, {"sliding_window": 20}),
}


def build(kind):
    model, settings = MODELS[kind]
    return model(model.config_class(**SIZES | settings)).eval()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("scheme", ["float", "mxfp6"])
@pytest.mark.parametrize("kind", MODELS)
@torch.no_grad()
def test_steps_give_the_logits_of_the_models_own_forward(kind, scheme):
    model, ids = build(kind), torch.randint(320, (1, 20))
    for vector in (parameter for parameter in model.parameters() if parameter.dim() == 1):
        vector.normal_(0.5, 0.3)
    thinbit.quantize(model, scheme)
    assert llama.supports(model, 20)
    step = llama.Stepper(model, ids[:, :5], 20)
    logits = torch.cat([step.logits, *(step(token) for token in ids[0, 5:])])
    torch.testing.assert_close(logits, model(ids).logits[0, 4:], rtol=1e-4, atol=1e-4)


def test_what_the_step_lacks_goes_through_transformers():
    ids = batch_for("llama", 1)["input_ids"]
    assert decode.generate(build("mistral"), ids, 8).loop == decode.LLAMA
    assert decode.generate(build("mistral"), ids, 9).loop == decode.PLAIN
    assert decode.generate(tiny("llama", hidden_act="gelu"), ids, 2).loop == decode.PLAIN
    assert decode.generate(tiny("gpt2"), ids, 2).loop == decode.PLAIN


@pytest.mark.parametrize(("name", "loop"), [("mlp", decode.PLAIN), ("mlp.up_proj", decode.LLAMA)])
def test_no_hook_is_skipped(name, loop):
    model, calls = tiny("llama"), []
    thinbit.quantize(model, "int8")
    model.model.layers[0].get_submodule(name).register_forward_hook(lambda *_: calls.append(1))
    assert (decode.generate(model, batch_for("llama", 1)["input_ids"], 5).loop, len(calls)) == (loop, 5)
