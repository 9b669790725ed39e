"""What `tune` and `quantize` share: their common options, and saving the result."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from enum import Enum, auto
from pathlib import Path
from typing import Any

import torch

from thinbit.errors import ThinbitError, located
from thinbit.files import as_path
from thinbit.formats.schemes import parse
from thinbit.io.checkpoint.api import save, write
from thinbit.io.checkpoint.writers import OWN
from thinbit.io.data.text import Paths
from thinbit.io.folder import MANIFEST, check_output
from thinbit.io.hub.embedding import is_embedding_model
from thinbit.io.pipeline_source import models_of, names_pipeline
from thinbit.io.text_model import TextModel, is_language_model
from thinbit.nn.plan import Plan
from thinbit.nn.sites import model_bytes
from thinbit.recipes.effort import Effort

FOR_TEXT_MODELS = {"text", "dataset", "fields", "effort", "fold", "format", "server", "max_bytes", "bits", "report"}
FOR_TEXT_MODELS |= {"batch", "prompt_tokens", "new_tokens", "metric"}
FOR_PIPELINES = {"text_encoder", "prompts", "steps", "height", "width", "call_options", "images"}


@dataclass(frozen=True, kw_only=True)
class Job:
    """docs/command-line.md describes the options, and what None defaults to."""

    model: str
    out: Path
    skip: Sequence[str] = ()
    device: str | None = None
    dtype: str | None = None
    text: Paths = ()
    dataset: str | None = None
    fields: Sequence[str] = ()
    effort: Effort | None = None
    fold: bool = True
    format: str | None = None
    text_encoder: str | None = None

    def validate(self) -> bool:
        """Checks the options before the model is loaded. Returns whether it is a diffusers pipeline."""
        pipeline = names_pipeline(self.model)
        given = [field.name for field in fields(self) if getattr(self, field.name) != field.default]
        for name in given:
            if pipeline and name in FOR_TEXT_MODELS and (name, self.format) != ("format", OWN):
                advice = "Give `prompts` instead." if name == "text" and hasattr(self, "prompts") else "Leave it out."
                raise ThinbitError(f"`{name}`: is for text models, and {self.model} is a diffusers pipeline. {advice}")
            if not pipeline and name in FOR_PIPELINES:
                raise ThinbitError(
                    f"`{name}`: is for diffusers pipelines, and no model_index.json was found at '{self.model}'. "
                    "Leave it out, or check the name and your login."
                )
        out = as_path(self.out)
        check_output(out)
        source = as_path(self.model).resolve() if self.model else None
        if out.exists() and out.resolve() == source:
            raise ThinbitError(
                f"`out`: {self.out} is the model itself, whose float weights would be lost. Choose another."
            )
        if pipeline and out.resolve().parent == source and (source / MANIFEST).is_file():
            raise ThinbitError(
                f"`out`: {self.out} is inside the checkpoint {self.model}, which would be damaged. Choose another."
            )
        if self.text_encoder is not None:
            with located("`text_encoder`"):
                parse(self.text_encoder)
        return pipeline


class Kind(Enum):
    LANGUAGE_MODEL = auto()
    ENCODER = auto()
    """Or any other model of transformers, such as one for speech or images."""
    EMBEDDING_MODEL = auto()
    PIPELINE = auto()

    @classmethod
    def of(cls, model: Any, folder: Path) -> "Kind":
        if is_language_model(model):
            return cls.LANGUAGE_MODEL
        return cls.EMBEDDING_MODEL if is_embedding_model(folder) else cls.ENCODER


@dataclass(frozen=True, kw_only=True)
class Saved:
    kind: Kind
    format: str = OWN
    device: torch.device
    plan: Plan
    bytes: int
    """Of the model, or of a pipeline's transformer."""
    float_bytes: int
    pipeline_bytes: int = 0
    float_pipeline_bytes: int = 0
    notes: tuple[str, ...] = ()
    streamed: bool = False
    """The model was quantized one weight at a time, and never was in memory whole."""


def save_text_model(opened: TextModel, job: Job, format: str, plan: Plan, float_bytes: int) -> Saved:
    notes = write(opened.model, as_path(job.out), None, format, stored_dtypes=not job.dtype)
    return Saved(
        kind=Kind.of(opened.model, opened.folder),
        format=format,
        device=opened.model.device,
        plan=plan,
        bytes=model_bytes(opened.model),
        float_bytes=float_bytes,
        notes=tuple(notes),
    )


def save_pipeline(pipeline: Any, out: Path, plan: Plan, float_sizes: dict[str, int]) -> Saved:
    save(pipeline, out)
    sizes = component_bytes(pipeline)
    return Saved(
        kind=Kind.PIPELINE,
        device=pipeline.device,
        plan=plan,
        bytes=sizes["transformer"],
        float_bytes=float_sizes["transformer"],
        pipeline_bytes=sum(sizes.values()),
        float_pipeline_bytes=sum(float_sizes.values()),
    )


def component_bytes(pipeline: Any) -> dict[str, int]:
    return {name: model_bytes(model) for name, model in models_of(pipeline).items()}
