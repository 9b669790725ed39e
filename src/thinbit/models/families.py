"""The decoder families that thinbit can describe. To add one, give it a line in `FAMILIES`."""

from collections.abc import Callable
from functools import partial
from typing import Any

from thinbit.models.decoder import Block
from thinbit.models.llama import read_llama_block

Reader = Callable[[Any], Block | None]
"""Describes a decoder layer of transformers. None if one of its modules was swapped for another kind."""

FAMILIES: dict[str, Reader] = {
    "Llama": read_llama_block,
    "Mistral": partial(read_llama_block, window_in_config=True),
    "Qwen2": read_llama_block,
    "Qwen3": read_llama_block,
}
"""By the prefix of its classes in transformers: `LlamaForCausalLM` and `LlamaDecoderLayer` for "Llama"."""
MODEL_SUFFIX, BLOCK_SUFFIX = "ForCausalLM", "DecoderLayer"


def reader_of(kind: type, suffix: str) -> Reader | None:
    if not (kind.__module__.startswith("transformers.") and kind.__name__.endswith(suffix)):
        return None
    return FAMILIES.get(kind.__name__.removesuffix(suffix))


def is_language_model(module: object) -> bool:
    return reader_of(type(module), MODEL_SUFFIX) is not None


def is_block(module: object) -> bool:
    return reader_of(type(module), BLOCK_SUFFIX) is not None
