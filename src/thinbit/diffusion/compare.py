"""One image generated before and after a change, at the same seed: its latents' PSNR, and the two side by side."""

import io
import math
import weakref
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from thinbit.diffusion.drawing import Drawings
from thinbit.diffusion.target import inside_wrappers
from thinbit.errors import ThinbitError, explained
from thinbit.files import StrPath, as_path, check_writable, write_bytes
from thinbit.progress import bar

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

    def __init__(self, drawings: Drawings, *, images: bool) -> None:
        self.drawings = drawings
        self.index = len(drawings.calls) - 1
        with bar("Generating with the untouched pipeline"):
            latents = drawings.generate(self.index)
            self.image = self._image() if images else None
        # A pipeline that cannot stop at its latents gives the decoded image as an array.
        self.compared = "final latents" if isinstance(latents, Tensor) else "final image"
        self.latents = torch.as_tensor(latents).cpu()
        if not self.latents.isfinite().all():
            raise ThinbitError("the untouched pipeline gives NaN or inf. Check its weights, or load it in bfloat16.")

    def psnr(self) -> float:
        """Of the pipeline as it is now."""
        with bar("Generating with the optimized pipeline"):
            return psnr(self.latents, torch.as_tensor(self.drawings.generate(self.index)).cpu())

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

        image = self.drawings.generate(self.index, "pil")[0]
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
