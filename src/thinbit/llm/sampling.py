"""From logits to the next token, in plain torch. The kernels in kernels/sampling/ follow the same rules."""

import math
import numbers
import secrets
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from thinbit.errors import ThinbitError
from thinbit.kernels.sampling.reference import kept
from thinbit.llm.grammar import Grammar, json_grammar
from thinbit.llm.prompts import is_integer

HOTTEST = 1e30
COLDEST = 1e-6
"""A lower temperature is greedy: dividing by it could overflow."""
NOT_FINITE = -1
"""The token of a row whose largest logit is NaN or infinite."""
NOT_FINITE_MESSAGE = "model: its logits hold NaN or infinity. Check its weights, or use bfloat16 if float16 overflows."
LARGEST_CHANGE = 1e4
"""Of a bias or a penalty, so that float16 holds the result."""

LogitsProcessor = Callable[[Tensor, Tensor], Tensor]
"""As in transformers: from the [1, length] tokens so far and the [1, vocabulary] logits to other logits."""


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """How one request chooses its tokens.

    The logits get the bias, the penalties, the grammar's mask and the processors. Then temperature applies, then
    top-k, top-p among what is left, and min-p. Tokens with equal logits share a fate.
    """

    temperature: float = 0.0
    top_k: int = 0
    """0 keeps every token."""
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int = 0
    repetition_penalty: float = 1.0
    """Divides a positive logit and multiplies a negative one, for the tokens of the prompt and the new ones."""
    presence_penalty: float = 0.0
    """Is taken off once for a token that is among the new ones, and `frequency_penalty` for each time that it is."""
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    processors: tuple[LogitsProcessor, ...] = ()
    grammar: Grammar | None = None
    logprobs: int | None = None
    """How many of the likeliest tokens are reported beside each new one. None reports nothing."""
    prompt_logprobs: int | None = None

    @property
    def greedy(self) -> bool:
        return self.temperature < COLDEST

    @property
    def penalizes(self) -> bool:
        return self.repetition_penalty != 1 or self.presence_penalty != 0 or self.frequency_penalty != 0

    @property
    def plain(self) -> bool:
        """Whether `settings` say everything."""
        changes = self.penalizes or self.logit_bias or self.processors or self.grammar
        return not changes and self.logprobs is None and self.prompt_logprobs is None

    def settings(self) -> dict[str, Any]:
        """For the kernels, to which a temperature of 0 is greedy."""
        cuts = {"top_k": self.top_k, "top_p": self.top_p, "min_p": self.min_p}
        return cuts | {"temperature": 0.0 if self.greedy else self.temperature, "seed": self.seed}


def checked_sampling(
    temperature: float,
    top_k: int | None,
    top_p: float,
    seed: int | None,
    *,
    min_p: float = 0.0,
    repetition_penalty: float = 1.0,
    presence_penalty: float = 0.0,
    frequency_penalty: float = 0.0,
    logit_bias: Mapping[int, float] | None = None,
    logits_processor: LogitsProcessor | Sequence[LogitsProcessor] | None = None,
    json_schema: Mapping[str, Any] | str | None = None,
    logprobs: int | None = None,
    prompt_logprobs: int | None = None,
    vocabulary: int = 2**31 - 1,
    tokenizer: Any = None,
    stop: Collection[int] = (),
) -> Sampling:
    """A schema needs the count of logits as `vocabulary`, the `tokenizer`, and the `stop` tokens that end its text."""
    if not isinstance(temperature, numbers.Real) or not temperature >= 0:
        raise ThinbitError(f"temperature: got {temperature!r}. Give a number, zero or more.")
    if top_k is not None and (not is_integer(top_k) or top_k < 0):
        raise ThinbitError(f"top_k: got {top_k!r}. Give a whole number above 0, or None.")
    if not isinstance(top_p, numbers.Real) or not 0 < top_p <= 1:
        raise ThinbitError(f"top_p: got {top_p!r}. Give a number above 0 and at most 1.")
    if seed is not None and (not is_integer(seed) or not 0 <= seed < 2**64):
        raise ThinbitError(f"seed: got {seed!r}. Give a whole number from 0 to 2**64 - 1, or None.")
    min_p = _number("min_p", min_p, 0, 1)
    if temperature == 0 and ((top_k or 1) > 1 or top_p < 1 or min_p > 0):
        cuts = "min_p" if min_p > 0 else "top_k and top_p"
        raise ThinbitError(f"temperature: is 0, so {cuts} would have no effect. Give one above 0, such as 1.")
    return Sampling(
        temperature=min(float(temperature), HOTTEST),
        top_k=int(top_k or 0),
        top_p=float(top_p),
        min_p=min_p,
        seed=secrets.randbits(64) if seed is None else int(seed),
        repetition_penalty=_number("repetition_penalty", repetition_penalty, 0.01, 100),
        presence_penalty=_number("presence_penalty", presence_penalty, -LARGEST_CHANGE, LARGEST_CHANGE),
        frequency_penalty=_number("frequency_penalty", frequency_penalty, -LARGEST_CHANGE, LARGEST_CHANGE),
        logit_bias=_bias(logit_bias, vocabulary),
        processors=_processors(logits_processor),
        logprobs=_top_count("logprobs", logprobs, vocabulary),
        prompt_logprobs=_top_count("prompt_logprobs", prompt_logprobs, vocabulary),
        grammar=None if json_schema is None else json_grammar(json_schema, tokenizer, vocabulary, stop),
    )


def _number(name: str, value: Any, lowest: float, highest: float) -> float:
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not is_number or not lowest <= value <= highest:
        raise ThinbitError(f"{name}: got {value!r}. Give a number from {lowest:g} to {highest:g}.")
    return float(value)


def _bias(given: Any, vocabulary: int) -> dict[int, float]:
    if given is not None and not isinstance(given, Mapping):
        raise ThinbitError(f"logit_bias: got a {type(given).__name__}. Give a dict from token ids to numbers.")
    bias = {}
    for token, value in (given or {}).items():
        if not is_integer(token) or not 0 <= token < vocabulary:
            raise ThinbitError(f"logit_bias: has the key {token!r}. Give token ids from 0 to {vocabulary - 1}.")
        banned = isinstance(value, float) and value == -math.inf
        bias[int(token)] = value if banned else _number(f"logit_bias[{token}]", value, -LARGEST_CHANGE, LARGEST_CHANGE)
    return bias


def _processors(given: Any) -> tuple[LogitsProcessor, ...]:
    processors = () if given is None else tuple(given) if isinstance(given, list | tuple) else (given,)
    if not all(map(callable, processors)):
        raise ThinbitError(
            f"logits_processor: got {given!r}. Give a function of (input_ids, scores), or a list of them."
        )
    return processors


def _top_count(name: str, count: Any, vocabulary: int) -> int | None:
    if count is not None and (not is_integer(count) or not 0 <= count <= vocabulary):
        raise ThinbitError(
            f"{name}: got {count!r}. Give how many of the likeliest tokens to report, from 0 to {vocabulary}, or None."
        )
    return None if count is None else int(count)


def sampler(sampling: Sampling, device: torch.device) -> Callable[[Tensor], Tensor]:
    """A function from [rows, vocabulary] logits to [rows] tokens. It has random numbers of its own."""
    random = torch.Generator(device).manual_seed(sampling.seed ^ sampling.seed >> 32)  # a CPU uses 32 bits

    def sample(logits: Tensor) -> Tensor:
        largest, tokens = logits.max(-1)
        if not sampling.greedy:
            weights = ((logits.float() - largest[:, None]) / sampling.temperature).exp()
            weights = weights.masked_fill(~kept(logits, weights, sampling.top_k, sampling.top_p, sampling.min_p), 0)
            # The Gumbel-max trick, with exponential noise.
            noise = torch.empty_like(weights).exponential_(generator=random).clamp(min=1e-30)
            tokens = (weights / noise).argmax(-1)
        return tokens.where(largest.isfinite(), NOT_FINITE)

    return sample


@dataclass(frozen=True, kw_only=True)
class Request:
    prompts: list[list[int]]
    new_tokens: int
    """At least one."""
    sampling: Sampling
    stop: Collection[int] = ()
    """A loop need not look at them: `emit` does."""
    emit: Callable[[list[int]], bool]
    """Takes each step's token for every prompt, and says whether to go on."""
    inputs: Mapping[str, Any] = field(default_factory=dict)
    """What else the model's forward takes for the one prompt, such as `pixel_values`."""
    rope_offset: int = 0
    """RoPE takes a token's position plus this."""

    @property
    def length(self) -> int:
        """Of the longest sequence, when it is done."""
        return max(map(len, self.prompts)) + self.new_tokens

    @property
    def rope_positions(self) -> range:
        return range(self.rope_offset, self.rope_offset + self.length)

    @property
    def lengths(self) -> range:
        """All that a sequence has at some time."""
        return range(min(map(len, self.prompts)), self.length + 1)
