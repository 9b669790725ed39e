"""For a model without a reader: a step of its own forward over a static cache, compiled, in a CUDA graph."""

import contextlib
import inspect
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from transformers import StaticCache, cache_utils

from thinbit.arithmetic import next_power_of_2
from thinbit.compat.compiler import highest_recompile_limit
from thinbit.compat.transformers import declares_static_step
from thinbit.errors import is_out_of_memory
from thinbit.llm.sampling import Request, sampler
from thinbit.llm.transformers_loop import left_padded
from thinbit.measure.graphs import run_and_capture, waiting_refused
from thinbit.models.decoder import UnsupportedError
from thinbit.models.marks import marks_of
from thinbit.models.reading import check_rope, has_alora, peft_configs, without_peft
from thinbit.nn.patch import alteration

SHORTEST_CACHE = 256
"""The cache's length is this times a power of two, since each length is compiled anew."""
CACHE_ARGUMENTS = ("cache", "past_key_values", "cache_params")
WITHOUT_WINDOW = {
    "StaticSlidingWindowLayer": cache_utils.StaticLayer,
    "LinearAttentionAndStaticSlidingWindowAttentionLayer": cache_utils.LinearAttentionAndStaticFullAttentionLayer,
}
"""A sliding layer counts its tokens in Python. One that keeps them all does not, and the mask still has the window."""


def signature(model: Any, request: Request) -> list[object]:
    """All that a `CapturedStep` depends on. Raises `UnsupportedError` for a request that none can serve."""
    inner = without_peft(model)
    if request.inputs:
        raise UnsupportedError("the prompt has more than text")
    if inner.training or not type(inner).__module__.startswith("transformers."):
        raise UnsupportedError("it is in training mode, or its class is not transformers' own")
    if has_alora(model) or any(config.peft_type == "XLORA" for config in peft_configs(model)):
        raise UnsupportedError("peft's wrapper chooses its adapters token by token")
    check_rope(inner.config.get_text_config(), request.lengths)
    return [len(request.prompts), _cache_length(request), len({*map(len, request.prompts)}) > 1, *marks_of(model)]


class CapturedStep:
    """It serves the requests of one `signature`, and keeps no weights alive. Raises `UnsupportedError`.

    Attributes:
        notes: Why the step is not compiled, if it is not.
    """

    def __init__(self, model: Any, request: Request) -> None:
        for module in model.modules():
            if altered := alteration(module, backward=False):
                raise UnsupportedError(f"one of its modules {altered.value}")
        model, length = without_peft(model), _cache_length(request)
        self.notes: tuple[str, ...] = ()
        self.arguments = set(inspect.signature(model.forward).parameters)
        self.tokens = torch.zeros((len(request.prompts), 1), dtype=torch.long, device=model.device)
        self.positions = torch.zeros_like(self.tokens)
        padded = len({*map(len, request.prompts)}) > 1
        self.mask = self.tokens.new_ones((len(self.tokens), length)) if padded else None
        with _refusing("its forward fails with a static cache"):
            self.cache = _static_cache(model, length)
            self.attends = any(isinstance(layer, cache_utils.StaticLayer) for layer in self.cache.layers)
            if (
                padded
                and not ({"attention_mask", "position_ids"} if self.attends else {"attention_mask"}) <= self.arguments
            ):
                raise UnsupportedError("padding would move its positions")
            self.logits = self._prefill(model, [[0, 0]] * len(self.tokens)).clone()
            self._check_step(model)
        self.graph = self._capture(model) if self.tokens.is_cuda else None

    def generate(self, model: Any, request: Request) -> None:
        model, sample = without_peft(model), sampler(request.sampling, self.tokens.device)
        tokens = sample(self.start(model, request.prompts))
        while request.emit(tokens.tolist()):
            self.tokens.copy_(tokens.clamp(min=0)[:, None])
            tokens = sample(self.advance(model))

    def start(self, model: Any, prompts: list[list[int]]) -> Tensor:
        """The logits after the prompts. Here and in `advance`, the model is without peft's wrapper."""
        self.cache.reset()
        return self._prefill(model, prompts)

    def advance(self, model: Any) -> Tensor:
        """The logits after `tokens`."""
        self.graph.replay() if self.graph else self._step(model)
        return self.logits

    def _forward(self, model: Any, ids: Tensor, positions: Tensor, mask: Tensor | None) -> Tensor:
        cache = next(name for name in CACHE_ARGUMENTS if name in self.arguments)
        optional = {"position_ids": positions, "attention_mask": mask, "logits_to_keep": 1}
        options = {name: value for name, value in optional.items() if name in self.arguments}
        logits: Tensor = model(input_ids=ids, use_cache=True, **{cache: self.cache}, **options).logits[:, -1]
        return logits

    def _prefill(self, model: Any, prompts: list[list[int]]) -> Tensor:
        ids, mask = left_padded(prompts, self.tokens.device)
        positions = (mask.cumsum(1) - 1).clamp(min=0)
        self.positions.copy_(positions[:, -1:] + 1)
        if self.mask is not None:
            self.mask.fill_(1)[:, : ids.shape[1]] = mask
        return self._forward(model, ids, positions, None if self.mask is None else mask)

    def _step(self, model: Any) -> None:
        self.logits.copy_(self._forward(model, self.tokens, self.positions, self.mask if self.attends else None))
        self.positions.add_(1)

    def _check_step(self, model: Any) -> None:
        """A replay does only what a step queues on the GPU."""
        self._step(model)  # kernels are compiled and timed on their first call
        before = self._python_state(model)
        with waiting_refused() if self.tokens.is_cuda else contextlib.nullcontext():
            self._step(model)
        self.cache.reset()
        self._prefill(model, [[0, 0]] * len(self.tokens))
        if self._python_state(model) != before:
            raise UnsupportedError("a step keeps some of its state in Python")

    def _python_state(self, model: Any) -> list[object]:
        """It holds the tensors' storage, so that no later tensor can be taken for the same."""
        values = [*_flattened([vars(layer) for layer in self.cache.layers])]
        values += [value for module in model.modules() for value in vars(module).values() if isinstance(value, Tensor)]
        on_host = [x.tolist() for x in values if isinstance(x, Tensor) and x.device != self.tokens.device]
        return [*(x.untyped_storage() if isinstance(x, Tensor) else x for x in values), *on_host, *marks_of(model)]

    def _capture(self, model: Any) -> torch.cuda.CUDAGraph:
        step: Callable[[Any], None] = torch.compile(self._step, fullgraph=True, dynamic=False)
        try:
            with highest_recompile_limit(), warnings.catch_warnings(action="ignore"), _refusing("torch.compile fails"):
                step(model)
        except UnsupportedError as reason:
            self.notes, step = (f"Its step is in a CUDA graph, but not compiled: {reason}.",), self._step
        with highest_recompile_limit(), _refusing("its step cannot be captured"):
            return run_and_capture(lambda: step(model), self.tokens.device)


def _cache_length(request: Request) -> int:
    return max(SHORTEST_CACHE, next_power_of_2(request.length))


def _static_cache(model: Any, length: int) -> Any:
    cache: Any = StaticCache(config=model.config, max_cache_len=length)
    if not declares_static_step(model):
        if not any(isinstance(layer, cache_utils.LinearAttentionLayer) for layer in cache.layers):
            raise UnsupportedError("its class does not declare that it works with a static cache")
        return cache  # it may rely on a sliding layer's count being a number, so it keeps transformers' own layers
    for index, layer in enumerate(cache.layers):
        if type(layer).__name__ in WITHOUT_WINDOW:
            states = getattr(layer, "number_of_states", 1)
            cache.layers[index] = WITHOUT_WINDOW[type(layer).__name__](max_cache_len=length, number_of_states=states)
    return cache


def _flattened(value: object) -> Iterator[object]:
    if isinstance(value, dict | list):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _flattened(each)
    else:
        yield value


@contextlib.contextmanager
def _refusing(what: str) -> Iterator[None]:
    try:
        yield
    except UnsupportedError:
        raise
    except Exception as error:
        if is_out_of_memory(error):
            raise
        raise UnsupportedError(
            f"{what} ({type(error).__name__}: {str(error).strip().partition(chr(10))[0][:200]})"
        ) from None
