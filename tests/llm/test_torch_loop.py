import pytest
import torch
import transformers
from families import FAMILIES, build, own_logits, random_prompts
from support import relative

import thinbit
from thinbit.llm import llama, torch_loop


@torch.inference_mode()
def stepped(model, sequences, steps, *, fp8_cache=False):
    """[row, step, vocabulary]: the logits after each prompt, and after each of the last `steps` tokens."""
    assert llama.obstacle(model) is None
    prompts, length = [ids[:-steps] for ids in sequences], max(map(len, sequences))
    step = torch_loop.Steps(llama.describe(model), prompts, length, fp8_cache)
    columns = torch.tensor([ids[-steps:] for ids in sequences]).T
    return torch.stack([step.logits, *(step(tokens) for tokens in columns)], 1)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("scheme", "fused", "lengths"), [("float", False, (20,)), ("mxfp6", True, (13, 40, 21))])
@pytest.mark.parametrize("family", FAMILIES)
def test_every_step_of_every_row_gives_transformers_logits(family, scheme, fused, lengths, monkeypatch):
    monkeypatch.setattr(torch_loop, "CHUNK", 16)
    model, sequences = build(family), random_prompts(*lengths)
    if fused:
        thinbit.fuse(model)
    thinbit.quantize(model, scheme)
    expected = torch.stack([own_logits(model, ids, 13) for ids in sequences])
    torch.testing.assert_close(stepped(model, sequences, 12), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_models_show_a_wrong_position(family):
    model, ids = build(family), torch.randint(320, (1, 20))
    shifted = torch.arange(20)[None] + (torch.arange(20) == 19)
    mask = torch.ones_like(ids)
    assert relative(model(ids, mask, position_ids=shifted).logits[0, -1], model(ids).logits[0, -1]) > 0.07


@pytest.mark.parametrize("size", [1e-4, 1.0, 1e4])
def test_fp8_cache_rounds_a_little_whatever_the_size_of_the_values(size):
    model, sequences = build("llama3").requires_grad_(False), random_prompts(30, 9)
    for layer in model.model.layers:
        layer.self_attn.v_proj.weight.mul_(size)
        layer.self_attn.o_proj.weight.div_(size)
    expected = torch.stack([own_logits(model, ids, 7) for ids in sequences])
    assert 0.005 < relative(stepped(model, sequences, 6, fp8_cache=True), expected) < 0.15


def test_smollm2_with_its_real_weights():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    try:
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    except OSError:
        pytest.skip(f"{name} cannot be downloaded")
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    texts = ["The capital of France is Paris, and that of Italy is", "One, two, three, four"]
    sequences = tokenizer(texts).input_ids
    expected = torch.stack([own_logits(model, ids, 6) for ids in sequences])
    torch.testing.assert_close(stepped(model, sequences, 5), expected, rtol=1e-3, atol=1e-3)
    assert "Paris" in thinbit.Generator(model, tokenizer).chat("What is the capital of France?", 12)
