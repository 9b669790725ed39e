"""From a model of transformers, or one block of it, to its description.

Code that runs a description calls few of the model's modules. So both functions raise `UnsupportedError` wherever
the result could differ from the model's own.
"""

import inspect
import sys
from typing import Any

from torch import Tensor, nn

from thinbit.compat.modules import has_global_forward_hooks, own_children, own_parameters
from thinbit.models.decoder import Block, Decoder, UnsupportedError
from thinbit.models.families import BLOCK_SUFFIX, FAMILIES, MODEL_SUFFIX, Reader, reader_of
from thinbit.models.llama import read_norm
from thinbit.nn.layers import QuantEmbedding, QuantLinear
from thinbit.nn.patch import alteration, is_converted, stock_class
from thinbit.nn.slices import Slice

STATIC_ROPE = ("default", "linear", "dynamic", "llama3", "yarn")
"""The RoPE scalings whose angles depend on the position alone. For "dynamic", only within the config's length."""
KNOWN_MODULES = (nn.Linear, nn.Embedding, nn.ModuleList, nn.SiLU, nn.Dropout, QuantLinear, QuantEmbedding, Slice)
"""Beside those that the family defines."""
MISMATCH = "is not as its config describes it"
UNREADABLE = "its modules are not those that its config describes"


def read_block(layer: nn.Module, kind: type | None = None, *, backward: bool) -> Block:
    """One decoder layer, for code that replaces its forward. torch.compile can trace this.

    Args:
        layer: Its own hooks still run, so only the modules inside it must be stock. They may be converted for training.
        kind: Its class in transformers, if something such as FSDP has given it a subclass.
        backward: Whether to refuse hooks on gradients too.
    """
    kind = kind or stock_class(layer)
    reader = reader_of(kind, BLOCK_SUFFIX)
    if reader is None:
        raise _unknown_class(kind, BLOCK_SUFFIX)
    for name, module in _submodules(layer):
        _check_stock(name, module, kind, backward=backward)
    _check_rope_function(kind)
    try:
        block = reader(layer)
    except (AttributeError, KeyError, TypeError):
        block = None
    if block is None:
        raise UnsupportedError(UNREADABLE)
    return block


def read_decoder(model: Any, length: int = 0) -> Decoder:
    """A whole causal language model, for inference on sequences of up to `length` tokens."""
    kind = type(model)
    reader = reader_of(kind, MODEL_SUFFIX)
    if reader is None:
        raise _unknown_class(kind, MODEL_SUFFIX)
    _check_config(model, length)
    if has_global_forward_hooks():
        raise UnsupportedError("a global module hook is registered")
    try:
        decoder = _describe(model, reader)
    except (AttributeError, KeyError, TypeError):
        raise UnsupportedError(UNREADABLE) from None
    for name, module in [("the model", model), *_submodules(model)]:
        if is_converted(module):
            raise UnsupportedError(f"{name} is converted for training")
        _check_stock(name, module, kind, backward=False)
        _check_parameters(name, module, decoder.like)
    _check_rope_function(kind)
    return decoder


def _describe(model: Any, reader: Reader) -> Decoder:
    body, blocks = model.model, []
    norm = read_norm(body.norm)
    for index, layer in enumerate(list(body.layers)[: model.config.num_hidden_layers]):
        block = reader(layer)
        usual = block and block.mixer.scale == block.mixer.head_size**-0.5
        if not (block and usual) or any(each.epsilon != norm.epsilon for each in block.norms()):
            raise UnsupportedError(f"model.layers.{index} {MISMATCH}")
        blocks.append(block)
    if not isinstance(model.lm_head, nn.Linear):
        raise UnsupportedError(f"lm_head {MISMATCH}")
    if any(2 * len(body.rotary_emb.inv_freq) != block.mixer.head_size for block in blocks):
        raise UnsupportedError("its RoPE covers only a part of each head")

    return Decoder(
        embedding=body.embed_tokens, rope=body.rotary_emb, blocks=tuple(blocks), norm=norm, head=model.lm_head
    )


def _unknown_class(kind: type, suffix: str) -> UnsupportedError:
    return UnsupportedError(f"{kind.__name__} is not one of {', '.join(family + suffix for family in FAMILIES)}")


def _check_config(model: Any, length: int) -> None:
    config = model.config
    if config.hidden_act not in ("silu", "swish"):
        raise UnsupportedError(f"its activation is {config.hidden_act}, not silu")
    rope = config.rope_parameters["rope_type"]
    if rope not in STATIC_ROPE:
        raise UnsupportedError(f"its RoPE scaling is {rope}")
    if rope == "dynamic" and length > config.max_position_embeddings:
        raise UnsupportedError(f"past {config.max_position_embeddings} tokens, its RoPE changes with every token")
    if getattr(config, "is_causal", True) is False:
        raise UnsupportedError("its attention is not causal")
    if model.training and config.attention_dropout:
        raise UnsupportedError("it is in training mode, with dropout")


def _submodules(module: nn.Module, prefix: str = "") -> list[tuple[str, nn.Module]]:
    found = []
    for name, child in own_children(module).items():
        if child is not None:
            found += [(prefix + name, child), *_submodules(child, f"{prefix}{name}.")]
    return found


def _check_stock(name: str, module: nn.Module, family: type, *, backward: bool) -> None:
    kind = stock_class(module)
    if kind.__module__ != family.__module__ and kind not in KNOWN_MODULES and kind.__name__ != "SiLUActivation":
        raise UnsupportedError(f"{name} is a {kind.__module__}.{kind.__name__}")
    if altered := alteration(module, backward=backward):
        raise UnsupportedError(f"{name} {altered.value}")
    if isinstance(module, nn.Dropout) and module.training and module.p:
        raise UnsupportedError(f"{name} is dropout, in training mode")


def _check_rope_function(family: type) -> None:
    rope = sys.modules[family.__module__].apply_rotary_pos_emb
    if inspect.isfunction(rope) and rope.__module__ != family.__module__:  # the `kernels` package may make it a module
        raise UnsupportedError("transformers' apply_rotary_pos_emb has been replaced")


def _check_parameters(name: str, module: nn.Module, like: Tensor) -> None:
    for tensor in own_parameters(module).values():
        if tensor is None:
            continue
        if type(tensor) is not nn.Parameter:
            raise UnsupportedError(f"{name} holds a {type(tensor).__name__}")
        if tensor.device != like.device or (tensor.dtype != like.dtype and tensor.is_floating_point()):
            raise UnsupportedError(
                f"{name} holds {tensor.dtype} on {tensor.device}, and the last norm {like.dtype} on {like.device}"
            )
