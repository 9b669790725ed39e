"""The arguments with which a pipeline generates the images that it is measured on."""

import inspect
from collections.abc import Mapping
from typing import Any

from thinbit.errors import ThinbitError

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
