"""Folders of small random models with their processors, as they would come from the hub."""

import transformers as hf
from families import SIZES, config_of, randomized, vision_language
from support import save_with_tokenizer, tiny

TYPED_TEMPLATE = (
    "{% for m in messages %}{{ m.role }}:{% for part in m.content %}{% if part.type == 'image' %}<boi>"
    "{% elif part.type == 'text' %}{{ part.text }}{% endif %}{% endfor %};{% endfor %}answer:"
)
"""Like SmolVLM's, it drops content that is a plain string."""


def with_images(folder):
    """Gemma 3, with its processor."""
    model = vision_language("gemma3")[0]
    save_with_tokenizer(model, folder)
    special = {"boi_token": "<boi>", "eoi_token": "<eoi>", "image_token": "<image>"}
    tokenizer = hf.AutoTokenizer.from_pretrained(folder, extra_special_tokens=special)
    model.config.image_token_index = tokenizer.image_token_id
    model.save_pretrained(folder)
    images = hf.Gemma3ImageProcessorPil(size={"height": 16, "width": 16})
    hf.Gemma3Processor(images, tokenizer, chat_template=TYPED_TEMPLATE, image_seq_length=4).save_pretrained(folder)
    return str(folder)


def conditional_generation(family):
    """A `*ForConditionalGeneration`."""
    if family in ("qwen3_5", "gemma3", "ministral3"):
        return vision_language(family)[0]
    sizes = {"hidden_size": 32, "intermediate_size": 32, "patch_size": 4}
    qwen = sizes | {"depth": 1, "num_heads": 2, "out_hidden_size": 128}
    vit = sizes | {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 16}
    rope = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [6, 5, 5]}}
    adapter = {"vision_output_dim": 32, "projector_input_dim": 32, "projector_output_dim": 32}
    text, vision = {
        "qwen3_vl": (SIZES | rope | {"head_dim": 32}, qwen | {"deepstack_visual_indexes": [0]}),
        "qwen2_5_vl": (SIZES | rope, qwen),
        "llama4": (SIZES | {"head_dim": 32, "num_local_experts": 2, "intermediate_size_mlp": 64}, vit | adapter),
        "smolvlm": (config_of("llama2").to_dict(), vit),
    }[family]
    config = hf.AutoConfig.for_model(family, text_config=text, vision_config=vision, pad_token_id=None)
    return randomized(hf.AutoModelForImageTextToText.from_config(config))


def embedding_model(folder, pooling="mean", *heads, body=None):
    """Saved by sentence-transformers itself."""
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import Pooling, Transformer

    plain = save_with_tokenizer(body or tiny("bert"), folder.with_name(f"{folder.name}-body"))
    modules = [Transformer(plain, max_seq_length=256), Pooling(64, pooling), *heads]
    SentenceTransformer(modules=modules, device="cpu").save(str(folder), create_model_card=False)
    return str(folder)
