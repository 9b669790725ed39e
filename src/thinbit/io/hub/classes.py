"""The classes that a file may name: those that diffusers and transformers export, and no others.

Both take seconds to import, and diffusers is an extra, so objects are recognized without importing either.
"""

import importlib
from collections.abc import Mapping, Sequence
from typing import Any

from thinbit.errors import explained

Bases = Mapping[str, Sequence[str]]
"""For each library, the names of the base classes that are allowed."""

PIPELINES: Bases = {"diffusers": ("DiffusionPipeline",)}
DIFFUSERS_MODELS: Bases = {"diffusers": ("ModelMixin",)}
MODELS: Bases = {**DIFFUSERS_MODELS, "transformers": ("PreTrainedModel",)}
WEIGHTLESS: Bases = {
    "diffusers": ("SchedulerMixin", "BaseGuidance"),
    "transformers": ("PreTrainedTokenizerBase", "ProcessorMixin", "ImageProcessingMixin", "FeatureExtractionMixin"),
}
COMPONENTS: Bases = {library: (*MODELS[library], *WEIGHTLESS[library]) for library in MODELS}


def import_diffusers(place: object) -> Any:
    with explained(f"{place}: needs diffusers", "Install it: pip install 'thinbit[diffusion]'", ImportError):
        return importlib.import_module("diffusers")


def derives(kind: type, bases: Bases) -> bool:
    return any(base.__name__ in bases.get(_library(base), ()) for base in kind.__mro__)


def find(library: object, name: object, bases: Bases) -> Any:
    """The class, or None if the library exports none of that name with one of these bases."""
    if not isinstance(library, str) or not isinstance(name, str) or library not in bases:
        return None
    try:
        kind = getattr(importlib.import_module(library), name, None)
    except (ImportError, RuntimeError):  # both import lazily, and the class needs a package that is missing
        return None
    return kind if isinstance(kind, type) and derives(kind, bases) else None


def name_of(value: object, bases: Bases) -> tuple[str, str] | None:
    """What `find` needs to give the value's class again, or None if it cannot."""
    library, name = _library(type(value)), type(value).__name__
    kind = find(library, name, bases)
    return (library, name) if kind is not None and isinstance(value, kind) else None


def _library(kind: type) -> str:
    return kind.__module__.partition(".")[0]
