"""Running the user's pipeline at fixed seeds, and recording the steps that its transformer takes."""

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from thinbit.compat.diffusers import without_progress_bar
from thinbit.compat.pytree import tree_flatten, tree_unflatten
from thinbit.errors import ThinbitError, refusing, suggestion
from thinbit.measure.batches import Batch, EvenSample, same_random_numbers
from thinbit.progress import bar

Item = TypeVar("Item")

PROMPTS = (
    "A red fox asleep in fresh snow at dawn, photograph with a shallow depth of field",
    'A shop front at night in the rain, with a neon sign that reads "OPEN LATE"',
    "Portrait of an old fisherman, oil on canvas",
    "An isometric drawing of a busy harbour town with cranes, ferries, market stalls and a lighthouse, in flat colours",
)
RESERVED_OPTIONS = ("prompt", "generator", "output_type", "return_dict")
STEPS = 8
"""Kept of each image."""
MAX_RECORDED = 32


@dataclass(frozen=True)
class Drawings:
    """The images to generate. Each has its place in the list as its seed."""

    pipeline: Any
    device: torch.device
    calls: list[dict[str, Any]]

    def generate(self, index: int, output_type: str = "latent") -> Any:
        options = self.calls[index] | {"output_type": output_type, "return_dict": False}
        options["generator"] = torch.Generator().manual_seed(index)
        advice = "Check that it runs by itself, and pass what it needs as call_options={...}."
        with (
            same_random_numbers(self.device),
            without_progress_bar(self.pipeline),  # it would tear ours
            refusing("the pipeline fails", advice),
        ):
            return self.pipeline(**options)[0]

    def record(self, transformer: nn.Module) -> list[list[Batch]]:
        """For each image, `STEPS` calls of the transformer from the first to the last."""
        images = []
        with bar("Recording denoising steps", len(self.calls)) as advance:
            for index in range(len(self.calls)):
                recorder = _Recorder()
                with transformer.register_forward_pre_hook(recorder, with_kwargs=True):
                    self.generate(index)
                if not recorder.sample.kept:
                    raise ThinbitError("the pipeline never calls its transformer. Check call_options, or give inputs.")
                images.append(spread(list(dict.fromkeys([*recorder.sample.kept, recorder.last])), STEPS))
                advance()
        return images


def plan_drawings(pipeline: Any, device: torch.device, prompts: object, options: object) -> Drawings:
    if not isinstance(options, Mapping | None):
        raise ThinbitError(f"call_options: expected a dict of the pipeline's arguments, got {type(options).__name__}.")
    options = dict(options or {})
    known = inspect.signature(pipeline.__call__).parameters
    for name in options:
        if name in RESERVED_OPTIONS:
            advice = "Give prompts=[...]." if name == "prompt" else "Leave it out."
            raise ThinbitError(f"call_options: thinbit sets '{name}' itself. {advice}")
        if name not in known:  # many pipelines would pass over it in silence
            hint = suggestion(str(name), known)
            raise ThinbitError(f"call_options: {type(pipeline).__name__} has no argument '{name}'.{hint}")
    if "prompt" not in known or "prompt_embeds" in options:
        if prompts is not None:
            raise ThinbitError("prompts: this call of the pipeline takes no text. Leave them out.")
        return Drawings(pipeline, device, [options] * 2)
    if isinstance(prompts, str):
        prompts = [prompts]
    texts = PROMPTS if prompts is None else prompts
    if not isinstance(texts, Sequence) or not texts or not all(isinstance(text, str) for text in texts):
        raise ThinbitError("prompts: expected a list of one or more strings.")
    return Drawings(pipeline, device, [options | {"prompt": text} for text in texts])


def spread(items: Sequence[Item], count: int) -> list[Item]:
    """At most `count` of them, evenly from the first to the last."""
    if len(items) <= count:
        return list(items)
    return [items[round(place * (len(items) - 1) / (count - 1))] for place in range(count)]


class _Recorder:
    """Keeps an even sample of calls. Tensors that stay the same stay one object, as a pipeline's prompt does."""

    last: Batch

    def __init__(self) -> None:
        self.sample = EvenSample(MAX_RECORDED)
        self._leaves: list[Any] = []

    def __call__(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        leaves, structure = tree_flatten((args, kwargs))
        earlier = self._leaves if len(self._leaves) == len(leaves) else [None] * len(leaves)
        self._leaves = list(map(_copy, leaves, earlier))
        self.last = Batch(*tree_unflatten(self._leaves, structure))
        self.sample.offer(lambda: self.last)


def _copy(leaf: object, earlier: object) -> object:
    if not isinstance(leaf, Tensor):
        return leaf
    if isinstance(earlier, Tensor) and (earlier.dtype, earlier.device) == (leaf.dtype, leaf.device):
        return earlier if torch.equal(earlier, leaf) else leaf.detach().clone()
    return leaf.detach().clone()
