"""What a draft gains on a model: the same greedy answers, timed with and without it."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from thinbit.errors import ThinbitError, located
from thinbit.io.data.chat import has_template
from thinbit.io.text_model import TextModel, open_model
from thinbit.llm.generator import Generator, told_by_notes
from thinbit.llm.prompts import chat_ids, context_length
from thinbit.llm.rows import OnStep
from thinbit.llm.speculation.draft import NAMES, Draft
from thinbit.llm.speculation.speculator import Counts
from thinbit.progress import bar

QUESTIONS = (
    "Explain how a refrigerator keeps food cold.",
    "I am moving to a new city next month. How can I meet people there?",
    "Write a short story about a lighthouse keeper who finds a letter.",
    "What are the advantages and drawbacks of learning a language as an adult?",
)
PASSAGES = (
    "The committee met on Tuesday to discus the plans for the new bridge. Its members agreed that the old one, which "
    "was built in 1931, can no longer carry the buses that cross it every morning. An engineer explained that repairs "
    "would cost nearly as much as a new bridge, and would last only fifteen years. Several residents asked weather "
    "the footpath would stay open during the work. The chair promised an answer before the next meeting, in March.",
    "To make the soup, chop two onions and soften them in butter over a low heat. Add the carrots and potatos, and "
    "stir for five minutes so that nothing sticks to the pan. Pour in enough stock to cover the vegetables, bring it "
    "to the boil, and let it simmer untill they are soft. Blend half of the soup and return it to the pot, which "
    "keeps some of its texture. Season it with salt and pepper, and serve it with warm bread.",
    "Dear Ms Okafor, thank you for you're letter of 4 June about the delayed delivery. I am sorry that the parts "
    "reached your workshop nine days late. Our supplier closed its warehouse after a flood, and we should of told "
    "you at once. We have refunded the cost of shipping, and your next order will be sent by express at no charge. "
    "Please call me directly if anything else is missing or damaged.",
    "Honeybees tell each other where to find flowers by dancing on the comb. The angle of the dance gives the "
    "direction of the food relative to the sun, and it's length gives the distance. Other workers follow the dancer "
    "in the dark, and feel her movements with there antennae. When a source runs dry, the dances for it stop within "
    "hours, so the colony shifts its effort without any bee being in charge.",
)
REWRITE = "Repeat the following text word for word, but correct its spelling mistakes.\n\n{}"
CHAT, REWRITING = "chat", "rewriting"


@dataclass(frozen=True, kw_only=True)
class Gain:
    """Speeds are in tokens/s, after each answer's first token."""

    task: str
    speed: float
    plain_speed: float
    tokens_per_step: float
    acceptance: float | None
    """The share of the verified drafts that was accepted. None if none was worth verifying."""

    def __str__(self) -> str:
        accepted = "no draft paid" if self.acceptance is None else f"{self.acceptance:.0%} of the drafts accepted"
        return (
            f"{self.task}: {self.speed / self.plain_speed:.2f}x ({self.plain_speed:,.1f} to {self.speed:,.1f} "
            f"tokens/s), {self.tokens_per_step:.2f} tokens a step, {accepted}"
        )


def open_draft(name: str | None, opened: TextModel, device: str | None, dtype: str | None) -> Any:
    """A Generator's `draft`, from a command's. Any other name than "ngram" and "mtp" is a model's."""
    if name is None or name in NAMES:
        return name
    with located("`draft`"):
        smaller = open_model(name, device, dtype)
    if not smaller.causal:
        raise ThinbitError(f"`draft`: {name} is no language model. Give ngram, mtp, or a smaller model.")
    own, other = (each.tokenizer.get_vocab() for each in (opened, smaller))
    if any(own.get(text, token) != token for text, token in other.items()):
        raise ThinbitError(
            f"`draft`: {name} has another tokenizer than {opened.name}. Give a model of the same family."
        )
    return smaller.model


def prompts_for(task: str, tokenizer: Any) -> list[list[int]]:
    texts = QUESTIONS if task == CHAT else [REWRITE.format(passage) for passage in PASSAGES]
    if has_template(tokenizer):
        return [chat_ids(tokenizer, text, {}) for text in texts]
    return [tokenizer(f"{text}\n\nAnswer:")["input_ids"] for text in texts]


def gains(model: Any, tokenizer: Any, draft: Draft, new_tokens: int, batch: int = 1) -> list[Gain]:
    """For each task that the model's context has room for. The first prompt only warms up."""
    with bar("Timing the draft"), told_by_notes():
        plain, drafting = Generator(model, tokenizer), Generator(model, tokenizer, draft=draft)
        found: list[Gain] = []
        for task in (CHAT, REWRITING):
            prompts = prompts_for(task, tokenizer)[:2]
            count = min(new_tokens, (context_length(model) or 1 << 30) - max(map(len, prompts)))
            if count > 1:
                warm_up, timed = ([[prompt] * batch] for prompt in prompts)
                timed_answers(plain, warm_up, 2)
                timed_answers(drafting, warm_up, count)
                found += filter(None, [compare(task, plain, drafting, draft.counts, timed, count)])
    return found


def describe(name: str, found: Sequence[Gain]) -> list[str]:
    nothing = "not measured, since the answers end at once, or the context is too short"
    return [f"Drafts by {name}, {gain}." for gain in [*map(str, found)] or [nothing]]


def compare(
    task: str,
    plain: Generator,
    drafting: Generator,
    counts: Counts,
    batches: Sequence[list[list[int]]],
    new_tokens: int,
) -> Gain | None:
    """The two take turns, and `counts` are the draft's. None if the answers end with their first tokens."""
    counts.clear()
    runs = [[timed_answers(each, [prompts], new_tokens) for each in (plain, drafting)] for prompts in batches]
    (plain_tokens, plain_seconds), (tokens, seconds) = (
        map(sum, zip(*own, strict=True)) for own in zip(*runs, strict=True)
    )
    if not (tokens and plain_tokens and counts.steps):
        return None
    return Gain(
        task=task,
        speed=tokens / seconds,
        plain_speed=plain_tokens / plain_seconds,
        tokens_per_step=1 + counts.accepted / counts.steps,
        acceptance=counts.accepted / counts.drafted if counts.drafted else None,
    )


def timed_answers(generator: Generator, batches: Sequence[list[list[int]]], new_tokens: int) -> tuple[int, float]:
    """The count of tokens after each answer's first, and their seconds."""
    tokens, seconds = 0, 0.0
    times: list[float] = []
    for prompts in batches:
        times.clear()
        answers = generator.generate(prompts, new_tokens, streamer=OnStep(lambda _: times.append(time.perf_counter())))
        tokens += sum(map(len, answers)) - sum(map(len, prompts)) - len(prompts)
        seconds += times[-1] - times[0]
    return tokens, seconds
