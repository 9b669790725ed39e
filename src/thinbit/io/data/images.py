"""The user's image files."""

from pathlib import Path

from PIL import Image, ImageOps

from thinbit.errors import explained
from thinbit.files import as_path


def read_image(path: Path) -> Image.Image:
    """Upright and in RGB. What is transparent becomes white, since it is often stored as black."""
    with explained(f"{path}: cannot be read as an image", "Give a local file, such as a PNG or a JPEG."):
        with Image.open(as_path(path)) as stored:
            image = ImageOps.exif_transpose(stored)
        if image.mode.startswith("I"):  # 16-bit grey, which `convert` would clip
            image = image.convert("I").point(lambda value: value / 257 + 0.5)
        image = image.convert("RGBA")
        return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")
