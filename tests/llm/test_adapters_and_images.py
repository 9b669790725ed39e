"""LoRA and vision-language models in thinbit's own loop, against transformers' `generate`."""

import peft
import pytest
import torch
from families import build, random_prompts, vision_language, with_lora

import thinbit
from thinbit import Generator, ThinbitError
from thinbit.bench.decode import random_model


def assert_same_tokens(generator, model, inputs, loop="fused"):
    expected = model.generate(**inputs, max_new_tokens=12, do_sample=False)
    assert torch.equal(generator.generate(**inputs, max_new_tokens=12), expected) and generator.loop == loop
    return expected


@pytest.mark.parametrize(("family", "scheme"), [("biases", "float"), ("qwen3_5", "mxfp6"), ("phi3", "mxfp4")])
def test_an_unmerged_lora_stays_in_the_loop_and_follows_its_switches(family, scheme):
    model, ids = build(family), torch.randint(320, (2, 9))
    thinbit.quantize(model, scheme)
    model, inputs = with_lora(model), {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    generator = Generator(model)
    adapted = assert_same_tokens(generator, model, inputs)
    with model.disable_adapter():
        assert not torch.equal(assert_same_tokens(generator, model, inputs), adapted)
    model.add_adapter("second", model.peft_config["default"])
    model.base_model.set_adapter(["default", "second"])
    assert not torch.equal(assert_same_tokens(generator, model.eval(), inputs), adapted)


@pytest.mark.parametrize(
    "settings", [{"use_dora": True}, {"targets": ["embed_tokens"]}, {"modules_to_save": ["lm_head"]}]
)
def test_other_adapters_go_through_transformers(settings):
    model, ids = with_lora(build("llama2"), **settings), torch.randint(320, (1, 9))
    with pytest.warns(UserWarning, match="through transformers"):
        assert_same_tokens(Generator(model), model, {"input_ids": ids}, "transformers")


@pytest.mark.filterwarnings("ignore")
def test_padding_does_not_come_between_virtual_tokens_and_the_prompt():
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=4)
    model, prompts = peft.get_peft_model(build("qwen3"), config).eval(), random_prompts(2, 30)
    expected = [model.generate(input_ids=torch.tensor([each]), max_new_tokens=9)[0].tolist() for each in prompts]
    assert Generator(model).generate(prompts, 9) == expected


@pytest.mark.filterwarnings("ignore")
def test_an_images_rope_offset_does_not_reach_the_next_text_prompt_outside_the_loop():
    model, inputs = vision_language("qwen3_5")
    model.lm_head.register_forward_hook(lambda *_: None)
    generator, text = Generator(model), inputs["input_ids"][:, 8:]
    expected = model.generate(input_ids=text, max_new_tokens=12)
    generator.generate(**inputs, max_new_tokens=2)
    assert torch.equal(generator.generate(text, 12, logprobs=0).output, expected)


@pytest.mark.parametrize("family", ["qwen3_5", "gemma3", "ministral3", "gemma4_small"])
def test_a_vision_language_model_decodes_in_the_loop_with_or_without_an_image(family):
    model, inputs = vision_language(family)
    generator = Generator(model)
    text = {"input_ids": inputs["input_ids"][:, 8:], "attention_mask": inputs["attention_mask"][:, 8:]}
    assert_same_tokens(generator, model, text)
    if "pixel_values" in inputs:
        seen = assert_same_tokens(generator, model, inputs)
        other = assert_same_tokens(generator, model, inputs | {"pixel_values": -inputs["pixel_values"]})
        assert not torch.equal(seen, other)
        assert_same_tokens(generator, model, text)


def test_an_image_goes_with_one_prompt_and_wrong_names_are_refused():
    model, inputs = vision_language("gemma3")
    generate = Generator(model).generate
    with pytest.raises(ThinbitError, match="one prompt"):
        generate([[1, 2], [3, 4]], pixel_values=inputs["pixel_values"])
    for wrong in ({"temprature": 1.0}, {"position_ids": torch.tensor([[5, 6]])}):
        with pytest.raises(TypeError, match=next(iter(wrong))):
            generate([1, 2], **wrong)
    assert generate([1, 2], 3, pixel_values=None) == generate([1, 2], 3)
    assert generate([[1, 2], [3, 4]], 3, token_type_ids=torch.zeros(2, 2)) == generate([[1, 2], [3, 4]], 3)


@pytest.mark.parametrize("family", ["qwen3_5", "ministral3", "gemma3"])
def test_a_vision_language_config_gives_a_model_with_random_weights(family, tmp_path):
    model = vision_language(family)[0]
    model.config.architectures = [type(model).__name__]
    model.config.save_pretrained(tmp_path)
    random = random_model(str(tmp_path), "int8", torch.float32, torch.device("cpu"))
    generator = Generator(random)
    assert len(generator.generate([1, 2], 3, stop_tokens=())) == 5 and generator.loop == "fused"
    assert not any(parameter.is_meta for parameter in random.parameters())
