"""An optimized language model's own `generate`, and so its `pipeline`, on `Generator`'s loop.

transformers still reads and checks the options. Only its decoding loop is replaced, and runs where ours cannot.
"""

import contextlib
import dataclasses
import functools
import inspect
import types
import warnings
import weakref
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from thinbit.compat.modules import add_fingerprint
from thinbit.compat.transformers import CACHE_NAMES, Decoding, fill_on_first_use, generate_with_loop
from thinbit.errors import ThinbitError
from thinbit.llm import transformers_loop
from thinbit.llm.generator import FUSED, TRANSFORMERS, Generator, SlowLoopWarning, told_by_notes
from thinbit.llm.own_options import (
    check_call,
    check_inputs,
    greedy_minimum,
    kind_of,
    model_inputs,
    new_tokens,
    sampling_arguments,
)
from thinbit.llm.rows import OnStep
from thinbit.models.decoder import UnsupportedError
from thinbit.models.reading import without_peft

OTHER_LOOPS = (
    *("assistant_model", "prompt_lookup_num_tokens", "assistant_early_exit", "custom_generate", "penalty_alpha"),
    *("dola_layers", "force_words_ids", "constraints", "num_beams", "cache_implementation"),
)
"""The options for which transformers leaves its greedy and sampling loop."""
ADAPTER_SWITCHES = ("active_adapters", "disable_adapters")


class _StoppedError(Exception):
    """Every row has met a stopping criterion."""


class _EarlyEndError(Exception):
    """A row has chosen an end token before its minimum length."""


def attach(model: nn.Module) -> list[str]:
    """Returns the plan's notes. A model that continues no prompts stays as it is."""
    model = without_peft(model)
    can_generate = getattr(model, "can_generate", None)
    if not (can_generate and can_generate()) or getattr(model.config, "is_encoder_decoder", False):
        return []
    detach(model)
    if "generate" in vars(model) or not hasattr(type(model), "can_generate"):
        return ["Its generate is replaced or wrapped, as by prompt tuning, and so keeps its own loop."]
    generate = vars(model)["generate"] = Generate(model)
    generator = generate.generator(model)
    return ["generate and pipeline run the fused loop."] if generator.loop == FUSED else list(generator.notes)


def detach(model: nn.Module) -> None:
    state = vars(without_peft(model))
    if isinstance(state.get("generate"), Generate):
        del state["generate"]


class Generate:
    """transformers' `generate`, on thinbit's loop where its options allow that.

    It holds the model's attributes, and not the model: the two would form a cycle, and so outlive `del`.
    """

    def __init__(self, model: Any) -> None:
        self._model = weakref.ref(model)
        self._twin: Any = object.__new__(type(model))
        self._generator: Generator | None = None
        self._told: set[str] = set()
        self.__name__, self.__doc__ = "generate", type(model).generate.__doc__
        self.__signature__ = inspect.signature(types.MethodType(type(model).generate, self._twin))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._model() or self._twin,)

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        model, decoded = self._model() or self._twin, False

        def decode(call: Decoding) -> Any:
            nonlocal decoded
            decoded = True
            return self._decode(model, call, options)

        output = generate_with_loop(model, decode, *arguments, **options)
        if not decoded:
            self._tell(f"the call has {_other_loop(model, arguments, options)}")
        return output

    def generator(self, model: Any) -> Generator:
        """For the model as it is now."""
        if type(self._twin) is not type(model):
            self._twin, self._generator = object.__new__(type(model)), None
        self._twin.__dict__ = {name: value for name, value in vars(model).items() if name != "generate"}
        if self._generator is None or self._generator.loop == TRANSFORMERS:
            with told_by_notes():
                self._generator = Generator(self._twin)
        return self._generator

    def _decode(self, model: Any, call: Decoding, given: Mapping[str, Any]) -> Any:
        if any(getattr(each, "__module__", None) == transformers_loop.__name__ for each in call.processors):
            return call.stock_loop()  # the user's own Generator has found no faster one
        steps = _Steps(call)
        try:
            with contextlib.suppress(_StoppedError):
                self._run(model, call, given, steps)
        except ThinbitError as reason:
            if steps.tokens:
                raise
            refusal = f"thinbit's refuses the call ({str(reason).partition('. ')[0]})"
            self._tell(str(reason) if isinstance(reason, UnsupportedError) else refusal)
        if not steps.tokens:
            return call.stock_loop()
        if call.streamer is not None:
            call.streamer.end()
        return _output(model, call, given, steps) if call.config.return_dict_in_generate else steps.sequences()

    def _run(self, model: Any, call: Decoding, given: Mapping[str, Any], steps: "_Steps") -> None:
        check_call(model, call, given)
        inputs = model_inputs(call, given)
        check_inputs(model, inputs)
        generator = self.generator(model)
        if generator.loop == TRANSFORMERS and model.device.type != "cuda":  # a GPU may still capture its step
            raise UnsupportedError(generator.notes[0].partition(": ")[2])
        config, count = call.config, new_tokens(call)
        records = config.return_dict_in_generate and (config.output_scores or config.output_logits)
        sampling = sampling_arguments(call, count, steps.record if records else None)
        vocabulary = model.get_input_embeddings().weight.shape[0]
        stop = [token for token in steps.ends if 0 <= token < vocabulary]
        run = functools.partial(generator.generate, stop_tokens=stop, streamer=OnStep(steps.add))
        if len(inputs) == 1 and not records and (minimum := greedy_minimum(call, steps.ends)):
            # The plain loop is faster, and gives the same tokens until it chooses an end token too early.
            steps.minimum = minimum
            with contextlib.suppress(_EarlyEndError):
                run(call.ids, count, **inputs)
                return
            steps.minimum, mask = 0, inputs["attention_mask"]
            inputs["attention_mask"] = (
                None if mask is None else nn.functional.pad(mask, (0, len(steps.tokens)), value=1)
            )
        run(steps.sequences(), count - len(steps.tokens), **sampling, **inputs)

    def _tell(self, reason: str) -> None:
        if reason not in self._told:
            self._told.add(reason)
            message = f"thinbit: generate runs transformers' own, slower loop, because {reason.rstrip('.')}."
            warnings.warn(message, SlowLoopWarning, stacklevel=2)


def _other_loop(model: Any, arguments: tuple[Any, ...], options: Mapping[str, Any]) -> str:
    configs = [options.get("generation_config"), *arguments[1:2], model.generation_config]
    for name in OTHER_LOOPS:
        if any(value not in (None, 1) for value in (options.get(name), *(getattr(c, name, None) for c in configs))):
            return name
    return "a decoding method other than greedy search and sampling"


class _Steps:
    """Does with each step's tokens what transformers' loop does: padding, the streamer and the stopping criteria."""

    def __init__(self, call: Decoding) -> None:
        self.call, self.padding = call, call.padding
        self.tokens: list[list[int]] = []
        self.logits: list[Tensor] = []
        self.scores: list[Tensor] = []
        self.open = [True] * len(call.ids)
        self.pads = any(hasattr(each, "eos_token_id") for each in call.criteria)
        ends = [each.eos_token_id for each in call.criteria if kind_of(each) == "EosTokenCriteria"]
        self.ends: set[int] = {token for each in ends for token in each.tolist()}
        self.criteria = [
            each for each in call.criteria if kind_of(each) not in ("EosTokenCriteria", "MaxLengthCriteria")
        ]
        self.checked = call.ids
        self.minimum = 0
        """Of the new tokens before an end token, for a loop that does not know of it."""
        self.stream = None
        if (
            self.criteria and call.ids.is_cuda
        ):  # on the loop's stream, reading an answer would wait for the queued steps
            self.stream = torch.cuda.Stream(call.ids.device)
            self.stream.wait_stream(torch.cuda.current_stream(call.ids.device))

    def record(self, logits: Tensor, scores: Tensor) -> None:
        self.logits.append(logits)
        self.scores.append(scores)

    def add(self, step: Tensor) -> None:
        tokens = step.tolist()
        if len(self.tokens) < self.minimum and not self.ends.isdisjoint(tokens):
            raise _EarlyEndError
        if self.pads:
            tokens = [token if is_open else self.padding for token, is_open in zip(tokens, self.open, strict=True)]
        self.tokens.append(tokens)
        if self.call.streamer is not None:
            self.call.streamer.put(torch.tensor(tokens, device="cpu"))
        met = self._met(tokens) if self.criteria else [False] * len(tokens)
        rows = zip(self.open, tokens, met, strict=True)
        self.open = [is_open and token not in self.ends and not stops for is_open, token, stops in rows]
        if not any(self.open) and self.criteria:
            raise _StoppedError

    def sequences(self) -> Tensor:
        if not self.tokens:
            return self.call.ids
        return torch.cat((self.call.ids, torch.tensor(self.tokens, device=self.call.ids.device).T), 1)

    def kept(self, name: str) -> tuple[Tensor, ...] | None:
        """The loop runs ahead, so it may have recorded a step too many."""
        config = self.call.config
        wanted = config.return_dict_in_generate and getattr(config, f"output_{name}")
        return tuple(each.clone() for each in getattr(self, name)[: len(self.tokens)]) if wanted else None

    def _met(self, tokens: list[int]) -> list[bool]:
        config = self.call.config
        scores = tuple(self.scores[: len(self.tokens)]) if self.scores and config.output_scores else None
        with torch.cuda.stream(self.stream) if self.stream else contextlib.nullcontext():
            self.checked = torch.cat((self.checked, torch.tensor(tokens, device=self.checked.device)[:, None]), 1)
            met: list[bool] = type(self.call.criteria)(self.criteria)(self.checked, scores).tolist()
        return met


def _output(model: Any, call: Decoding, given: Mapping[str, Any], steps: _Steps) -> Any:
    """Few callers read the cache, so the model's own forward fills it when one does."""
    from transformers.generation.utils import GenerateDecoderOnlyOutput

    sequences, cache = steps.sequences(), call.cache
    if cache is not None:
        name = next(name for name in CACHE_NAMES if name in call.model_inputs)
        fill_on_first_use(
            cache,
            functools.partial(
                _fill, model, _fingerprint(model), name, sequences[:, :-1].clone(), model_inputs(call, given)
            ),
        )
    key = next(each.name for each in dataclasses.fields(GenerateDecoderOnlyOutput) if each.name in CACHE_NAMES)
    parts: dict[str, Any] = {"sequences": sequences, "scores": steps.kept("scores"), "logits": steps.kept("logits")}
    return GenerateDecoderOnlyOutput(**parts, **{key: cache})


def _fingerprint(model: nn.Module) -> list[object]:
    """Changes with the weights, and with which adapters are on."""
    marks: list[object] = []
    for module in model.modules():
        add_fingerprint(module, marks)
        if isinstance(scaling := vars(module).get("scaling"), dict):
            marks.append(repr([scaling, *(getattr(module, name, None) for name in ADAPTER_SWITCHES)]))
    return marks


def _fill(model: Any, marks: list[object], name: str, ids: Tensor, inputs: Mapping[str, Any], cache: Any) -> None:
    if _fingerprint(model) != marks:
        raise ThinbitError(
            "the cache that generate returned is filled at its first use, and the model has changed since. "
            "Use it before the change, or pass generate a cache of your own."
        )
    known = inspect.signature(model.forward).parameters
    arguments = {"input_ids": ids, **{key: x for key, x in inputs.items() if x is not None}}
    for key, x in arguments.items():
        if key == "attention_mask" or key.endswith("token_type_ids"):  # the new tokens are text, and attended to
            arguments[key] = nn.functional.pad(x, (0, ids.shape[1] - x.shape[1]), value=int(key == "attention_mask"))
    if "attention_mask" in arguments and "position_ids" in known:
        arguments["position_ids"] = (arguments["attention_mask"].long().cumsum(1) - 1).clamp(min=0)
    last_only = {"logits_to_keep": 1} if "logits_to_keep" in known else {}
    with torch.no_grad():
        model(**{key: x.to(model.device) for key, x in arguments.items()}, **{name: cache}, use_cache=True, **last_only)
