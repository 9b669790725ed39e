"""The private parts of transformers' models, configs, experts and loader. Importing this does not import it."""

import functools
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from thinbit.arithmetic import round_up
from thinbit.errors import ThinbitError

EXPERTS_FLAGS = ("is_transposed", "has_bias", "has_gate", "_apply_gate")
PRETRAINED_PATH_ATTRIBUTES = ("name_or_path", "_name_or_path")
IGNORED_SPARE = "_keys_to_ignore_on_load_unexpected"
IGNORED_MISSING = "_keys_to_ignore_on_load_missing"
"""A model's attributes, with patterns of tensor names that its checkpoints may hold in excess, or lack."""
CACHE_NAMES = ("cache", "past_key_values", "cache_params")
"""The argument of a forward that takes the KV cache, in the versions of transformers."""
_UNPACKED = ContextVar("unpacked", default=False)


def from_config(kind: Any, config: Any, **options: Any) -> Any:
    """A model class, or an auto class, built on the meta device."""
    with torch.device("meta"):
        if hasattr(kind, "_from_config"):
            return kind._from_config(config, **options)
        return kind.from_config(config, trust_remote_code=False, **options)


def attention_implementation(config: Any) -> str:
    """Such as "sdpa"."""
    return str(config._attn_implementation)


@contextmanager
def known_unpacked() -> Iterator[None]:
    """Spares transformers its search of the positions for packed sequences, in which the host waits for the GPU."""
    _patch_packing_search()
    token = _UNPACKED.set(True)
    try:
        yield
    finally:
        _UNPACKED.reset(token)


@functools.cache
def _patch_packing_search() -> None:
    from transformers import masking_utils

    stock = masking_utils.find_packed_sequence_indices

    def search(position_ids: Tensor) -> Tensor | None:
        return None if not torch.compiler.is_compiling() and _UNPACKED.get() else stock(position_ids)

    masking_utils.find_packed_sequence_indices = search


def float32_patterns(model: Any, dtype: torch.dtype) -> list[str]:
    """Globs of the tensors that `from_pretrained` keeps in float32 when it is asked for `dtype`."""
    always = getattr(model, "_keep_in_fp32_modules_strict", None) if dtype.itemsize == 2 else None
    in_float16 = getattr(model, "_keep_in_fp32_modules", None) if dtype == torch.float16 else None
    return [*(always or ()), *(in_float16 or ())]


def declares_static_step(model: Any) -> bool:
    """Whether its class says that it takes a static cache, and that a step decides nothing in Python."""
    return bool(model._can_compile_fullgraph)


def own_settings(model: Any) -> set[str]:
    """The arguments of `generate` that the model's generation config sets."""
    from transformers import GenerationConfig

    known = vars(GenerationConfig()).keys() - {"transformers_version", "_from_model_config", "_commit_hash"}
    return known & set(model.generation_config.to_diff_dict())


@dataclass(frozen=True, kw_only=True)
class Decoding:
    """What `generate` hands to its greedy and sampling loop, once it has merged and checked its options."""

    ids: Tensor
    processors: Any
    criteria: Any
    config: Any
    synced: bool
    streamer: Any
    model_inputs: dict[str, Any]
    stock_loop: Callable[[], Any]

    @property
    def padding(self) -> int | None:
        token = self.config._pad_token_tensor
        return None if token is None else int(token)

    @property
    def cache(self) -> Any:
        return next((self.model_inputs[name] for name in CACHE_NAMES if name in self.model_inputs), None)

    @property
    def has_users_cache(self) -> bool:
        return bool(getattr(self.cache, "_is_user_defined", False))


def generate_with_loop(model: Any, loop: Callable[[Decoding], Any], /, *arguments: Any, **options: Any) -> Any:
    """The `generate` of the model's class, with `loop` in place of its greedy and sampling loop.

    transformers looks for that on the class, so the call goes to an object of a subclass with the model's attributes.
    """
    kind: Any = type(model)
    twin: Any = object.__new__(_with_loop(kind))
    twin.__dict__ = vars(model)
    object.__setattr__(twin, "thinbit_call", (model, loop))
    return kind.generate(twin, *arguments, **options)


@functools.cache
def _with_loop(kind: Any) -> Any:
    def sample(
        twin: Any,
        input_ids: Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        synced_gpus: bool = False,
        streamer: Any = None,
        **model_kwargs: Any,
    ) -> Any:
        model, loop = twin.thinbit_call
        arguments = (input_ids, logits_processor, stopping_criteria, generation_config, synced_gpus, streamer)
        call = Decoding(
            ids=input_ids,
            processors=logits_processor,
            criteria=stopping_criteria,
            config=generation_config,
            synced=synced_gpus,
            streamer=streamer,
            model_inputs=model_kwargs,
            stock_loop=functools.partial(kind._sample, model, *arguments, **model_kwargs),
        )
        return loop(call)

    members = {"_sample": sample, "__slots__": ("thinbit_call",), "__module__": kind.__module__}
    return type(kind.__name__, (kind,), members)


def fill_on_first_use(cache: Any, fill: Callable[[Any], object]) -> None:
    """`fill` gets the cache when something first looks at its layers. Until then it has a subclass."""
    kind = type(cache)

    def filled(self: Any) -> Any:
        waiting, self.__class__ = type(self), kind
        try:
            fill(self)
        except ThinbitError:  # it must not pass for an empty cache
            self.__class__ = waiting
            raise
        return self

    members = {
        "layers": property(lambda self: filled(self).layers),
        "__reduce_ex__": lambda self, protocol: filled(self).__reduce_ex__(protocol),
    }
    cache.__class__ = type(kind.__name__, (kind,), members)


def has_experts_interface(module: Any) -> bool:
    """Whether transformers' flags describe what it computes."""
    return all(hasattr(module, flag) for flag in EXPERTS_FLAGS) and hasattr(type(module).forward, "__wrapped__")


def is_expert_parallel(experts: Any) -> bool:
    return bool(getattr(experts, "_is_expert_parallel", False))


def has_default_gate(experts: Any) -> bool:
    """That is `act_fn(gate) * up`, with gate as the first half."""
    return getattr(experts._apply_gate, "__name__", "") == "_default_apply_gate"


def apply_gate(experts: Any, hidden: Tensor) -> Any:
    return experts._apply_gate(hidden)


def has_output_norm(experts: Any) -> bool:
    return bool(getattr(experts, "has_post_expert_norm", False))


def apply_output_norm(experts: Any, y: Tensor, ids: Tensor) -> Any:
    return experts._apply_post_expert_norm(y, ids) if has_output_norm(experts) else y


def experts_implementation(experts: Any) -> str:
    """What transformers runs a layer of float experts with."""
    return getattr(getattr(experts, "config", None), "_experts_implementation", None) or "eager"


def forget_quantizer(model: Any) -> None:
    """Removes what makes transformers treat a model of thinbit's as quantized."""
    config = vars(model).get("config")
    settings = getattr(config, "quantization_config", None)
    if settings is not None and dict(settings).get("quant_method") == "thinbit":
        for name in ("quantization_config", "_is_quantized"):
            vars(config).pop(name, None)
    if vars(model).get("quantization_method") == "thinbit":
        for name in ("hf_quantizer", "quantization_method", "is_quantized", "_weight_conversions"):
            vars(model).pop(name, None)


def patch_models(modeling_utils: Any) -> None:
    """Two methods of every model replace weights. For a model without quantized layers, neither changes."""
    kind = modeling_utils.PreTrainedModel
    kind.resize_token_embeddings = _refusing_quantized(kind.resize_token_embeddings)
    kind.load_adapter = _taking_floats(kind.load_adapter)


def _taking_floats(stock: Callable[..., Any]) -> Callable[..., Any]:
    """An adapter's file may hold the embedding and the head too."""

    @functools.wraps(stock)
    def load_adapter(model: Any, *args: Any, **kwargs: Any) -> Any:
        with ExitStack() as undo:
            for layer in (module for module in model.modules() if hasattr(module, "takes_floats")):
                vars(layer)["takes_floats"] = True
                undo.callback(vars(layer).pop, "takes_floats", None)
            return stock(model, *args, **kwargs)

    return load_adapter


def _refusing_quantized(stock: Callable[..., Any]) -> Callable[..., Any]:
    """Resizing would put a float head in the place of a quantized one."""

    @functools.wraps(stock)
    def resize(
        model: Any, new_num_tokens: int | None = None, pad_to_multiple_of: int | None = None, *args: Any, **kwargs: Any
    ) -> Any:
        for layer in (model.get_input_embeddings(), model.get_output_embeddings()):
            if hasattr(layer, "stored_parts"):
                rows = layer.weight.shape[0]
                if round_up(new_num_tokens or rows, pad_to_multiple_of or 1) != rows:
                    raise ThinbitError(
                        "resize_token_embeddings: the embedding or the head is quantized. Resize first and then "
                        "quantize, or call thinbit.dequantize(model) before resizing."
                    )
        return stock(model, new_num_tokens, pad_to_multiple_of, *args, **kwargs)

    return resize


class LoadingHooks:
    """A mixin for an `HfQuantizer`, with public names for its hooks."""

    before_weights: Callable[..., None]
    after_weights: Callable[[], None]
    to_float: Callable[[Any], None]

    def _dequantize(self, model: Any, dtype: torch.dtype | None = None) -> Any:
        self.to_float(model)
        return model if dtype in (None, model.dtype) else model.to(dtype)

    def _process_model_before_weight_loading(self, model: Any, **options: Any) -> None:
        self.before_weights(model, options)

    def _process_model_after_weight_loading(self, model: Any, **options: Any) -> Any:
        self.after_weights()
        model._weight_conversions = []  # `save_pretrained` would split and join codes as if they were floats
        return model


def intercept_tie_weights(model: Any, callback: Callable[[set[str], dict[str, Any]], None]) -> None:
    """`from_pretrained` calls `tie_weights` once the tensors are in, and before accelerate's hooks are.

    `callback` runs in place of that one call, with the missing keys and the other options.
    """

    def tie_weights(missing_keys: set[str] | None = None, **options: Any) -> None:
        if missing_keys is not None:
            del vars(model)["tie_weights"]
            callback(missing_keys, options)

    vars(model)["tie_weights"] = tie_weights


class Filled:
    """Makes `from_pretrained` see a model that needs no tensors, and leave the values that it has."""

    def __init__(self, model: Any) -> None:
        self.model = model
        self.buffers = [(module, dict(module._buffers)) for module in model.modules()]
        self.ignored: Collection[str] | None = getattr(model, IGNORED_SPARE, None)
        for each in (*model.modules(), *model.parameters(), *model.buffers()):
            vars(each)["_is_hf_initialized"] = True
        vars(model).update({"state_dict": lambda *_, **__: {}, IGNORED_SPARE: {".*"}})

    def restore_tensors(self) -> None:
        del vars(self.model)["state_dict"]
        for module, buffers in self.buffers:  # transformers has made the computed ones anew, without values
            module._buffers.update(buffers)

    def restore_checks(self) -> None:
        vars(self.model)[IGNORED_SPARE] = self.ignored
