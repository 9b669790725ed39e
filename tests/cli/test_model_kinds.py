"""Models for speech, images and translation in `quantize`, and vision-language models in every command."""

import json
import shutil
from pathlib import Path

import numpy as np
import peft
import pytest
import torch
import transformers as hf
from families import build, with_lora
from manual import follow
from model_folders import conditional_generation, with_images
from PIL import Image
from safetensors.torch import load_file, save_file
from support import batch_for, relative, save_with_tokenizer, tiny

from thinbit import Generator, ThinbitError, load
from thinbit.io.data.images import read_image
from thinbit.io.hub import huggingface

WHISPER = {"vocab_size": 320, "d_model": 64, "num_mel_bins": 8, "max_source_positions": 10, "pad_token_id": 0}
WHISPER |= {f"{side}_{size}": 2 for side in ("encoder", "decoder") for size in ("layers", "attention_heads")}


def other_model(kind):
    """With its inputs, its processor and its auto class."""
    if kind == "whisper":
        inputs = {"input_features": torch.randn(2, 8, 20), "decoder_input_ids": torch.randint(320, (2, 5))}
        model = hf.WhisperForConditionalGeneration(hf.WhisperConfig(**WHISPER)).eval()
        return model, inputs, hf.WhisperFeatureExtractor(feature_size=8), hf.AutoModelForSpeechSeq2Seq
    if kind == "vit":
        return tiny(kind), batch_for(kind), hf.ViTImageProcessorPil(size=16), hf.AutoModelForImageClassification
    return tiny(kind), batch_for(kind), hf.ByT5Tokenizer(), hf.AutoModelForSeq2SeqLM


@pytest.mark.parametrize("kind", ["whisper", "vit", "t5"])
def test_any_model_is_quantized_and_opens_with_its_processor(thinbit, refusal, kind):
    model, inputs, processor, auto = other_model(kind)
    model.save_pretrained("float")
    files = processor.save_pretrained("float")
    result = thinbit("quantize", "float", "--scheme", "int8", "--out", "out", "--json")
    assert result["bytes"] < 0.6 * result["float_bytes"]
    assert all(Path(file).read_bytes() == Path("out", Path(file).name).read_bytes() for file in files)
    for opened in (load("out"), auto.from_pretrained("out")):
        assert 0 < relative(opened(**inputs).logits, model(**inputs).logits) < 0.05
    assert "without calibration" in refusal("quantize", "float", "--scheme", "int8", "--out", "b", "--effort", "best")


def test_tables_stay_tied_to_each_other_where_only_the_head_is_untied(thinbit):
    """As in Flan-T5, whose config says that the head is tied too."""
    model, inputs = tiny("t5"), batch_for("t5")
    model.lm_head.weight = torch.nn.Parameter(torch.randn_like(model.shared.weight))
    model.save_pretrained("float")
    thinbit("quantize", "float", "--scheme", "int8", "--out", "out")
    for opened in (load("out"), hf.AutoModelForSeq2SeqLM.from_pretrained("out")):
        assert relative(opened(**inputs).logits, model(**inputs).logits) < 0.05


def test_the_parts_of_a_model_may_differ_in_their_attention(thinbit):
    """TrOCR's decoder lacks sdpa, which its encoder has."""
    decoder = hf.TrOCRConfig(vocab_size=320, d_model=64, decoder_layers=1, decoder_ffn_dim=32)
    encoder = hf.ViTConfig(hidden_size=48, intermediate_size=32, num_hidden_layers=1, image_size=16, patch_size=8)
    config = hf.VisionEncoderDecoderConfig.from_encoder_decoder_configs(encoder, decoder)
    model, inputs = hf.VisionEncoderDecoderModel(config).eval(), batch_for("vit")
    inputs["decoder_input_ids"] = torch.randint(320, (2, 4))
    model.save_pretrained("float")
    thinbit("quantize", "float", "--scheme", "int8", "--out", "out")
    assert relative(load("out")(**inputs).logits, model(**inputs).logits) < 0.05


def test_a_speech_model_may_lack_the_tensor_that_only_training_uses(thinbit):
    sizes = {"hidden_size": 48, "intermediate_size": 32, "num_hidden_layers": 1, "conv_dim": [8] * 7}
    model, audio = hf.Wav2Vec2ForCTC(hf.Wav2Vec2Config(**sizes)).eval(), torch.randn(1, 2000)
    model.save_pretrained("float", state_dict={k: v for k, v in model.state_dict().items() if "masked" not in k})
    thinbit("quantize", "float", "--scheme", "int8", "--out", "out")
    assert relative(load("out")(audio).logits, model(audio).logits) < 0.05


@pytest.mark.filterwarnings("ignore:Generating through transformers")
@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_vl", "qwen2_5_vl", "ministral3", "llama4", "smolvlm"])
def test_a_vision_language_model_is_a_language_model(thinbit, scripted, family):
    model = conditional_generation(family)
    save_with_tokenizer(model, "float")
    ids = hf.AutoTokenizer.from_pretrained("float")("Hello", return_tensors="pt").input_ids
    expected = model.generate(ids, max_new_tokens=4, do_sample=False, eos_token_id=0)[0, ids.shape[1] :].tolist()
    assert thinbit("generate", "float", "--prompt", "Hello", "--max-new-tokens", "4", "--json")["tokens"] == expected

    Path("t.txt").write_text("A sentence to tune on. " * 12)
    options = ("--text", "t.txt", "--json")
    tuned = thinbit("tune", "float", "--out", "out", "--scheme", "int8", "--new-tokens", "2", *options)
    assert (tuned["unit"], tuned["metric"]) == ("tokens/s", "KL") and tuned["run"].startswith("thinbit generate")
    scores = thinbit("eval", "out", *options)
    assert 0 < scores["kl"] < 0.02 and scores["perplexity"] == pytest.approx(scores["reference_perplexity"], rel=0.1)


@pytest.mark.parametrize(
    ("saved", "auto"),
    [
        ("qwen3_5", hf.AutoModelForCausalLM),
        ("llama4", hf.AutoModelForCausalLM),
        ("llama", hf.AutoModel),
        ("mixtral", hf.AutoModel),
    ],
)
def test_a_checkpoint_opens_as_any_class_that_its_float_model_does(thinbit, saved, auto):
    model = tiny(saved) if saved in ("llama", "mixtral") else conditional_generation(saved)
    save_with_tokenizer(model, "float")
    thinbit("quantize", "float", "--scheme", "int8", "--out", "out")
    opened, whole, ids = auto.from_pretrained("out"), load("out"), torch.randint(300, (2, 7))
    assert type(opened) is type(auto.from_pretrained("float")) is not type(model)
    torch.testing.assert_close(opened(ids)[0], (whole.model if auto is hf.AutoModel else whole)(ids)[0])


@pytest.mark.filterwarnings("ignore:thinbit. out lacks")
def test_another_class_gets_a_new_head_with_a_warning_but_never_a_new_body(thinbit):
    save_with_tokenizer(tiny("bert"), "float")
    thinbit("quantize", "float", "--scheme", "int8", "--out", "out")
    with pytest.warns(UserWarning, match="classifier.weight, classifier.bias, so they are random"):
        opened = hf.AutoModelForSequenceClassification.from_pretrained("out", num_labels=3)
    ids = torch.randint(300, (2, 7))
    assert opened(ids).logits.shape == (2, 3) and torch.equal(opened.bert(ids)[1], load("out")(ids)[1])
    for layers in (1, 3):
        with pytest.raises(ThinbitError, match=r"encoder\.layer"):
            hf.AutoModelForSequenceClassification.from_pretrained("out", num_hidden_layers=layers)


def test_generate_shows_the_model_an_image_and_fills_a_template_of_typed_parts(thinbit, refusal, tmp_path):
    thinbit("quantize", with_images(tmp_path / "float"), "--scheme", "int8", "--out", "out")
    model, processor = load("out"), hf.AutoProcessor.from_pretrained("out")
    command, answers = ("generate", "out", "--prompt", "What?", "--max-new-tokens", "8"), set()
    for colours in ([], ["red"], ["blue"], ["red", "blue"]):
        for colour in colours:
            Image.new("RGB", (20, 24), colour).save(f"{colour}.png")
        parts = [*({"type": "image", "path": f"{each}.png"} for each in colours), {"type": "text", "text": "What?"}]
        settings = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
        inputs = processor.apply_chat_template([{"role": "user", "content": parts}], **settings)
        expected = model.generate(**inputs, max_new_tokens=8, do_sample=False)[0, inputs.input_ids.shape[1] :]
        answer = thinbit(*command, *(f"--image={each}.png" for each in colours), "--json")
        assert answer["tokens"] == expected.tolist() and answer["prompt_tokens"] == inputs.input_ids.shape[1]
        answers.add(tuple(answer["tokens"]))
        if not colours:
            assert Generator(model, processor.tokenizer).chat("What?", 8) == answer["text"]
    assert len(answers) == 4

    assert "none.png: cannot be read as an image" in refusal(*command, "--image", "none.png")
    assert "one prompt" in refusal(*command, "--image", "red.png", "--prompt", "Why?")
    assert "put <boi> into --prompt" in refusal(*command, "--image", "red.png", "--raw")
    text_only = save_with_tokenizer(tiny("llama"), "llama")
    assert "not a vision-language model" in refusal("generate", text_only, "--prompt", "Hi", "--image", "red.png")


@pytest.mark.parametrize("base", ["float", "int8"])
def test_generate_takes_an_adapter_on_the_base_that_it_names_or_another(thinbit, refusal, base, monkeypatch):
    save_with_tokenizer(build("qwen3"), "float")
    thinbit("quantize", "float", "--scheme", "int8", "--out", "int8")
    adapted = with_lora(load(base) if base == "int8" else hf.AutoModelForCausalLM.from_pretrained(base))
    adapted.save_pretrained("lora")
    ids = hf.AutoTokenizer.from_pretrained("float")("Hello").input_ids
    expected = adapted.generate(input_ids=torch.tensor([ids]), max_new_tokens=8, do_sample=False)[0, len(ids) :]
    options = ("--prompt", "Hello", "--max-new-tokens", "8", "--json")
    answer = thinbit("generate", "lora", *options)
    assert answer["tokens"] == expected.tolist() != thinbit("generate", base, *options)["tokens"]
    assert answer["loop"] == "fused"
    with monkeypatch.context() as inside:
        inside.chdir("lora")
        assert thinbit("generate", ".", *options)["tokens"] == expected.tolist()

    Path(base).rename("moved")
    config = json.loads(Path("lora/adapter_config.json").read_text())
    Path("lora/adapter_config.json").write_text(json.dumps(config | {"base_model_name_or_path": f"./{base}"}))
    assert "--base names another" in refusal("generate", "lora", *options)
    assert thinbit("generate", "lora", "--base", "moved", *options)["tokens"] == expected.tolist()
    for layers, fault in ((1, "has no place for"), (3, "lacks the tensor")):
        save_with_tokenizer(build("qwen3", num_hidden_layers=layers), "other")
        assert fault in refusal("generate", "lora", "--base", "other", *options)
    assert "is for an adapter" in refusal("generate", "moved", "--base", "moved", *options)
    assert "merge_and_unload" in refusal("quantize", "lora", "--scheme", "int8", "--out", "out")


@pytest.mark.parametrize("auto", [hf.AutoModelForCausalLM, hf.AutoModelForImageTextToText])
def test_an_adapter_on_a_vision_language_model_runs_whichever_class_trained_it(thinbit, auto):
    save_with_tokenizer(conditional_generation("qwen3_5"), "float")
    thinbit("quantize", "float", "--scheme", "int8", "--out", "int8")
    adapted = with_lora(auto.from_pretrained("int8"))
    adapted.save_pretrained("lora")
    ids = hf.AutoTokenizer.from_pretrained("float")("Hello", return_tensors="pt").input_ids
    expected = adapted.generate(input_ids=ids, max_new_tokens=6, do_sample=False)[0, ids.shape[1] :].tolist()
    assert thinbit("generate", "lora", "--prompt", "Hello", "--max-new-tokens", "6", "--json")["tokens"] == expected


@pytest.mark.parametrize("kind", ["added tokens", "prompt tuning"])
def test_generate_gives_pefts_tokens_for_other_adapters(thinbit, kind):
    base = hf.AutoModelForCausalLM.from_pretrained(save_with_tokenizer(build("qwen3"), "float"))
    if kind == "added tokens":
        base.resize_token_embeddings(330)
        adapted = with_lora(base, modules_to_save=["embed_tokens", "lm_head"])
    else:
        adapted = peft.get_peft_model(base, peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=4))
    adapted.eval().save_pretrained("adapter")
    ids = hf.AutoTokenizer.from_pretrained("float")("Hello", return_tensors="pt").input_ids
    expected = adapted.generate(input_ids=ids, attention_mask=torch.ones_like(ids), max_new_tokens=6, do_sample=False)
    answer = thinbit("generate", "adapter", "--prompt", "Hello", "--max-new-tokens", "6", "--json")
    assert answer["tokens"] == expected[0, ids.shape[1] :].tolist()


def test_a_classifiers_adapter_is_refused(refusal):
    base = hf.AutoModelForSequenceClassification.from_pretrained(save_with_tokenizer(build("qwen3"), "float"))
    with_lora(base, task_type="SEQ_CLS").save_pretrained("lora")
    assert "an adapter for SEQ_CLS" in refusal("generate", "lora", "--prompt", "Hello")


def test_an_adapter_that_moves_to_or_from_rescaled_channels_gets_a_note(thinbit):
    save_with_tokenizer(tiny("llama"), "float")
    Path("text.txt").write_text("The quick brown fox jumps over the lazy dog. " * 60)
    for out, *flags in (("folded",), ("unfolded", "--no-fold")):
        thinbit("quantize", "float", "--scheme", "int4:g32", "--text", "text.txt", "--out", out, *flags)
    for base in ("float", "folded"):
        with_lora(hf.AutoModelForCausalLM.from_pretrained(base)).save_pretrained(f"on-{base}")

    def is_noted(adapter, base):
        result = thinbit("generate", adapter, "--base", base, "--prompt", "Hi", "--max-new-tokens", "1", "--json")
        return "rescaled the channels of" in " ".join(result["notes"])

    assert is_noted("on-float", "folded") and is_noted("on-folded", "float")
    assert not is_noted("on-float", "unfolded") and not is_noted("on-folded", "folded")


@pytest.mark.parametrize("suffix", [".png", ".tiff", ".pgm"])
def test_sixteen_bit_grey_is_scaled_to_eight(tmp_path, suffix):
    levels = np.arange(256).reshape(16, 16)
    Image.fromarray((levels * 257).astype(np.uint16)).save(tmp_path / f"grey{suffix}")
    assert (np.asarray(read_image(tmp_path / f"grey{suffix}")) == levels[..., None]).all()


def test_a_hub_models_shards_are_those_that_its_index_names(thinbit, tmp_path, monkeypatch):
    model, hub, cache = tiny("llama"), tmp_path / "hub", tmp_path / "cache"
    save_with_tokenizer(model, hub)
    names = {key: f"layers-{index % 2}.safetensors" for index, key in enumerate(load_file(hub / "model.safetensors"))}
    for shard in set(names.values()):
        save_file({key: model.state_dict()[key] for key in names if names[key] == shard}, hub / shard)
    (hub / "model.safetensors").rename(hub / "consolidated.safetensors")
    (hub / "model.safetensors.index.json").write_text(json.dumps({"weight_map": names}))

    def download(_, revision=None, allow_patterns=("config.json",)):
        cache.mkdir(exist_ok=True)
        return [shutil.copy(file, cache) for pattern in allow_patterns for file in hub.glob(pattern)]

    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda name, _: download(name)[0])
    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    assert huggingface.download("some/model") == cache and not (cache / "consolidated.safetensors").exists()
    assert "Not carried" not in thinbit("quantize", "cache", "--scheme", "int8", "--out", "out")
    ids = torch.randint(300, (1, 8))
    assert relative(load("out")(ids).logits, model(ids).logits) < 0.05 and not list(Path("out").glob("layers*"))


def test_the_guide_runs(thinbit, tmp_path):
    Image.new("RGB", (20, 24), "red").save("photo.jpg")
    replacements = {
        "HuggingFaceTB/SmolVLM-256M-Instruct": with_images(tmp_path / "float"),
        "--tokens 512": "--tokens 64",
    }
    commands, names = follow("docs/guides/vision-language.md", replacements)
    prompt_tokens = names["inputs"]["input_ids"].shape[1]
    assert names["tokens"][0, prompt_tokens:].tolist() == thinbit(*commands[-1][1:], "--json")["tokens"]
