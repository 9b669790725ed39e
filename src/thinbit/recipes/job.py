"""What `tune` and `quantize` share: their common options, and saving the result."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from enum import Enum, auto
from pathlib import Path
from typing import Any

import torch

from thinbit.errors import ThinbitError, located
from thinbit.files import as_path
from thinbit.formats.schemes import parse
from thinbit.io.checkpoint.api import check_output, save, write
from thinbit.io.checkpoint.gguf_file import names_file
from thinbit.io.checkpoint.writers import COMPRESSED, GGUF, OWN, checked_format
from thinbit.io.data.text import Paths
from thinbit.io.folder import MANIFEST, read_manifest
from thinbit.io.gguf import FILE
from thinbit.io.hub.embedding import is_embedding_model
from thinbit.io.hub.upload import Upload, check_upload, upload
from thinbit.io.pipeline_source import models_of, names_pipeline
from thinbit.io.text_model import TextModel
from thinbit.models.causal import is_language_model
from thinbit.nn.plan import Plan
from thinbit.nn.sites import model_bytes
from thinbit.recipes.effort import Effort

FOR_TEXT_MODELS = {"text", "dataset", "fields", "effort", "fold", "format", "server", "max_bytes", "bits", "report"}
FOR_TEXT_MODELS |= {"batch", "prompt_tokens", "new_tokens", "metric", "embeddings", "draft"}
FOR_PIPELINES = {"text_encoder", "prompts", "steps", "height", "width", "call_options", "images"}
SERVERS = {"vllm": COMPRESSED, "llama.cpp": GGUF}
"""The format of each."""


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
    server: str | None = None
    text_encoder: str | None = None
    push_to_hub: str | None = None
    private: bool = False

    @property
    def saved_format(self) -> str:
        if self.server is None:
            return checked_format(self.format or OWN)
        if self.server not in SERVERS:
            raise ThinbitError(f"`server`: expected one of {', '.join(SERVERS)}, not {self.server!r}.")
        if self.format not in (None, SERVERS[self.server]) and (self.server, self.format) != ("vllm", OWN):
            raise ThinbitError(
                f"`format`: {self.server} opens {SERVERS[self.server]}, not {self.format}. Leave it out."
            )
        return self.format or SERVERS[self.server]

    @property
    def is_one_file(self) -> bool:
        return self.saved_format == GGUF and names_file(as_path(self.out))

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
        if self.saved_format != GGUF and names_file(out):
            raise ThinbitError(f"`out`: {self.out} names a GGUF file. Pass format='gguf', or name a folder.")
        check_output(out, self.saved_format)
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
        if self.private and self.push_to_hub is None:
            raise ThinbitError("`private`: is for an upload. Pass push_to_hub=..., or leave it out.")
        if self.push_to_hub is not None:
            if self.is_one_file:
                raise ThinbitError(f"`push_to_hub`: uploads a folder, and {self.out} is one file. Name a folder.")
            check_upload(self.push_to_hub, private=self.private)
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
    served: bool = False
    """vLLM runs it."""
    gguf: Path | None = None
    upload: Upload | None = None
    upload_failure: str | None = None


def completed(job: Job, saved: Saved) -> Saved:
    """Adds what only the written files say, and uploads them if the job asks for that."""
    out = as_path(job.out)
    if saved.format == GGUF:
        file = Path(job.out) if job.is_one_file else Path(job.out, FILE)
        saved = replace(saved, gguf=file, bytes=as_path(file).stat().st_size)
    saved = replace(saved, served=bool((read_manifest(out) or {}).get("served")))
    try:
        return replace(saved, upload=upload(out, job.push_to_hub, private=job.private)) if job.push_to_hub else saved
    except ThinbitError as error:
        return replace(saved, upload_failure=str(error))


def save_text_model(opened: TextModel, job: Job, plan: Plan, float_bytes: int) -> Saved:
    notes = write(opened.model, as_path(job.out), None, job.saved_format, stored_dtypes=not job.dtype)
    return Saved(
        kind=Kind.of(opened.model, opened.folder),
        format=job.saved_format,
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
