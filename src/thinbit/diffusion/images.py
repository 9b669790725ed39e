"""Generating images with the user's pipeline at fixed seeds: to record its steps, and to compare before and after."""

import inspect
import io
import math
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from thinbit.compat.diffusers import without_progress_bar
from thinbit.compat.tensors import tree_flatten, tree_unflatten
from thinbit.errors import ThinbitError, explained, refusing, suggestion
from thinbit.files import StrPath, as_path, check_writable, write_bytes
from thinbit.measure.batches import Batch, EvenSample, same_random_numbers
from thinbit.nn.sites import inside_wrappers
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
class ImageRequests:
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
        """For each image, `STEPS` calls of the transformer from the first to the last. Empty if it is not called."""
        images = []
        with bar("Recording denoising steps", len(self.calls)) as advance:
            for index in range(len(self.calls)):
                recorder = _Recorder()
                with transformer.register_forward_pre_hook(recorder, with_kwargs=True):
                    self.generate(index)
                if not recorder.sample.kept:
                    return []
                images.append(spread(list(dict.fromkeys([*recorder.sample.kept, recorder.last])), STEPS))
                advance()
        return images


def plan_images(pipeline: Any, device: torch.device, prompts: object, options: object) -> ImageRequests:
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
        return ImageRequests(pipeline, device, [options] * 2)
    if isinstance(prompts, str):
        prompts = [prompts]
    texts = PROMPTS if prompts is None else prompts
    if not isinstance(texts, Sequence) or not texts or not all(isinstance(text, str) for text in texts):
        raise ThinbitError("prompts: expected a list of one or more strings.")
    return ImageRequests(pipeline, device, [options | {"prompt": text} for text in texts])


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


IMAGE_FORMATS = {".png": "PNG", ".jpg": "JPEG", ".jpeg": "JPEG", ".webp": "WEBP"}
_LAST_PSNR: weakref.WeakKeyDictionary[nn.Module, float | None] = weakref.WeakKeyDictionary()
"""Kept outside the model, since it would not hold for a copy that is loaded into another pipeline."""


def last_psnr(transformer: nn.Module) -> float | None:
    """What the last `optimize` measured, in dB.

    inf if the latents are identical, NaN if they are not finite, and None if it compared no image.
    """
    return _LAST_PSNR.get(inside_wrappers(transformer))


def record_psnr(transformer: nn.Module, value: float | None) -> None:
    _LAST_PSNR[transformer] = value


class Comparison:
    """Made while the pipeline is untouched. It generates the last of the images, which "auto" holds out."""

    def __init__(self, requests: ImageRequests, *, images: bool) -> None:
        self.requests = requests
        self.index = len(requests.calls) - 1
        with bar("Generating with the untouched pipeline"):
            latents = requests.generate(self.index)
            self.image = self._image() if images else None
        # A pipeline that cannot stop at its latents gives the decoded image as an array.
        self.compared = "final latents" if isinstance(latents, Tensor) else "final image"
        self.latents = torch.as_tensor(latents).cpu()
        if not self.latents.isfinite().all():
            raise ThinbitError("the untouched pipeline gives NaN or inf. Check its weights, or load it in bfloat16.")

    def psnr(self) -> float:
        """Of the pipeline as it is now."""
        with bar("Generating with the optimized pipeline"):
            return psnr(self.latents, torch.as_tensor(self.requests.generate(self.index)).cpu())

    def note(self, value: float) -> str:
        against = "the untouched pipeline at the same seed"
        if value == math.inf:
            return f"No difference in the {self.compared} from {against}."
        if math.isnan(value):
            return f"There is NaN or inf in the {self.compared}, and none from {against}."
        return f"PSNR of the {self.compared} against {against}: {value:.1f} dB."

    def write(self, path: Path) -> None:
        """The untouched pipeline's image is on the left."""
        from PIL import Image

        assert self.image is not None
        with bar("Generating with the optimized pipeline"):
            left, right = self.image, self._image()
        both = Image.new("RGB", (left.width + right.width, left.height))
        both.paste(left, (0, 0))
        both.paste(right, (left.width, 0))
        content = io.BytesIO()
        both.save(content, IMAGE_FORMATS[path.suffix.lower()])
        with explained(f"{path}: cannot be written", "Choose another path.", OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            write_bytes(path, content.getvalue())

    def _image(self) -> Any:
        from PIL import Image

        image = self.requests.generate(self.index, "pil")[0]
        if not isinstance(image, Image.Image):
            raise ThinbitError("images: this pipeline does not generate still images. Leave the argument out.")
        return image


def psnr(reference: Tensor, other: Tensor) -> float:
    """In dB, with the reference's range as the peak. inf if they are equal, and NaN if `other` is not finite."""
    reference, other = reference.double(), other.double()
    if not other.isfinite().all():
        return math.nan
    if torch.equal(reference, other):
        return math.inf
    return float(10 * torch.log10((reference.max() - reference.min()).square() / (other - reference).square().mean()))


def image_path(given: StrPath) -> Path:
    """Checked before any long work."""
    path = as_path(given)
    if path.suffix.lower() not in IMAGE_FORMATS or path.is_dir():
        raise ThinbitError(f"images: '{path}' is not the name of an image file. Give one such as compared.png.")
    check_writable(path.parent)
    return path


BINNING = "use_resolution_binning"


def call_options(
    others: Mapping[str, Any] | None, *, steps: int | None, height: int | None, width: int | None
) -> dict[str, Any]:
    named = {"num_inference_steps": steps, "height": height, "width": width}
    options = {name: value for name, value in named.items() if value is not None}
    for name in options.keys() & (others or {}).keys():
        raise ThinbitError(f"`call_options`: {name} is given twice. Keep one.")
    return {**options, **(others or {})}


def disable_binning(pipeline: Any, options: dict[str, Any]) -> None:
    """Otherwise PixArt generates at its trained size, and then resizes the image."""
    if BINNING in inspect.signature(pipeline.__call__).parameters:
        options.setdefault(BINNING, False)
