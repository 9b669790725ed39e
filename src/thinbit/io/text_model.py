"""Opening the command line's MODEL: a hub name or a folder, of a model of transformers."""

import copy
import sys
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import SafetensorError, safe_open
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, MODEL_FOR_MASKED_LM_MAPPING_NAMES

from thinbit.compat.transformers import from_config
from thinbit.errors import ThinbitError, explained, refusing
from thinbit.files import as_path, read_json
from thinbit.formats.encoding import FLOAT_DTYPES
from thinbit.io.checkpoint.api import load
from thinbit.io.checkpoint.importing import foreign_config
from thinbit.io.data.chat import has_template
from thinbit.io.folder import PLAN, UNUSED, has_safetensors, read_manifest, recover, refuse_gguf, weight_files
from thinbit.io.hub import claims, embedding, huggingface
from thinbit.io.hub.names import NotStreamable
from thinbit.io.hub.source import Source
from thinbit.io.pipeline_source import names_pipeline
from thinbit.io.shards import Shards
from thinbit.io.staging import matches
from thinbit.measure.device import cpu_multiplies_bfloat16, device_for
from thinbit.models.causal import is_language_model, runs_on_text
from thinbit.nn.sites import inside_wrappers

ADAPTER_CONFIG = "adapter_config.json"
PROCESSOR_TEMPLATE = "chat_template.json"


@dataclass(frozen=True)
class TextModel:
    name: str
    model: Any
    tokenizer: Any
    """None if the model was opened without `for_text`."""
    source: str | None
    """For a thinbit checkpoint, the float model that it was made from."""
    folder: Path
    notes: tuple[str, ...] = ()

    @property
    def causal(self) -> bool:
        return is_language_model(inside_wrappers(self.model))

    @property
    def embeds(self) -> bool:
        """Whether it is a model of sentence-transformers."""
        return not self.causal and embedding.is_embedding_model(self.folder)

    def running(self) -> AbstractContextManager[None]:
        advice = "Check that its tokenizer is its own, and that its --dtype does not overflow."
        return refusing(f"{self.name}: fails on this text", advice)


def open_model(name: str, device: str | None, dtype: str | None, *, for_text: bool = True) -> TextModel:
    """The default device is the GPU if there is one. The default dtype is the stored one, unless the CPU lacks it.

    `for_text` refuses a model that does not run on text alone, or has no tokenizer.
    """
    target = device_for(device)
    name, folder = _locate(name)
    manifest = read_manifest(folder)
    optional = [PLAN, UNUSED, *manifest.get("carried", ())] if manifest else []
    for file in manifest["files"] if manifest else ():
        needed = matches(file, huggingface.TOKENIZER_FILES) or not any(
            f"{each}/".startswith(f"{file}/") for each in optional
        )
        if needed and not (folder / file).exists():
            raise ThinbitError(f"{name}: has lost its {file}. Copy the whole folder again.")
    if for_text:
        _check_runs_on_text(name, folder)
    if _is_quantized(folder):
        model: Any = load(folder, device=target)
        chosen = _dtype_for(model.config, target, dtype) if manifest and manifest.get("stored_dtype") else dtype
        if chosen not in (None, "auto"):
            huggingface.change_dtype(model, getattr(torch, str(chosen)))
    else:
        model = _open_float(name, folder, target, dtype)
    huggingface.check_finite(name, model)
    model.name_or_path = name  # where `save` finds the other files
    tokenizer = open_tokenizer(name, folder) if for_text else None
    return TextModel(name, model, tokenizer, manifest["source"] if manifest else None, folder)


def open_source(name: str, dtype: str | None) -> Source:
    """A float checkpoint that can be read weight by weight, by default in its stored dtype. Raises NotStreamable."""
    name, folder = _locate(name)
    if _is_quantized(folder):
        raise NotStreamable("it is not a float checkpoint")
    config, kind = _config(name, folder)
    if not has_safetensors(folder):
        raise NotStreamable("its weights are not in safetensors files")
    if kind is None:
        raise NotStreamable("its config names no class of transformers")
    if runs_on_text(config, kind) and huggingface.has_tokenizer(folder):
        open_tokenizer(name, folder)  # refuses a broken one, which would be carried over
    shards = Shards(weight_files(folder))
    floats = (entry.dtype for entry in shards.entries.values() if entry.dtype in FLOAT_DTYPES)
    stored = config.dtype or next(floats, torch.float32)
    model = huggingface.outline(folder, {}, dtype=getattr(torch, dtype) if dtype else stored)
    return Source(folder, model, shards)


def open_tokenizer(name: str, folder: Path) -> Any:
    with explained(f"{name}: its tokenizer cannot be loaded", "Check its files."):
        tokenizer: Any = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        if not has_template(tokenizer) and (folder / PROCESSOR_TEMPLATE).is_file():
            tokenizer.chat_template = read_json(folder / PROCESSOR_TEMPLATE)["chat_template"]
    return tokenizer


def open_processor(opened: TextModel) -> Any:
    """Of a model that takes images."""
    if not hasattr(opened.model.config, "vision_config"):
        raise ThinbitError(f"`images`: {opened.name} is not a vision-language model. Leave it out.")
    advice = "Check that its folder has the processor's files. Many processors also need: pip install torchvision"
    with explained(f"{opened.name}: its processor cannot be loaded", advice):
        processor = transformers.AutoProcessor.from_pretrained(opened.name, trust_remote_code=False)
    if not hasattr(processor, "image_processor"):
        raise ThinbitError(f"{opened.name}: has no image processor. {advice}")
    return processor


def is_hub_name(name: str) -> bool:
    return bool(name) and not (as_path(name).exists() or name.startswith((".", "/", "~")) or name.count("/") > 1)


def _locate(name: str) -> tuple[str, Path]:
    """The name to show, and the folder. A hub model's files are downloaded."""
    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()
    folder = as_path(name or "./")
    recover(folder)
    refuse_gguf(folder)
    if name and folder.is_dir():
        name = str(folder)
        _refuse_pipeline(name)
        if (folder / ADAPTER_CONFIG).is_file() and not (folder / huggingface.CONFIG).is_file():
            raise ThinbitError(
                f"{name}: is an adapter, which only `thinbit generate`, `chat` and `serve` take. Give its base model, "
                "or merge the two with peft's merge_and_unload and save that."
            )
        if not (folder / huggingface.CONFIG).is_file():
            raise ThinbitError(f"{name}: has no {huggingface.CONFIG}. Give a model's folder or its hub name.")
        return name, folder
    if not is_hub_name(name):
        raise ThinbitError(f"{name or 'MODEL'}: no such folder. Give a model's folder or its hub name.")
    try:
        return name, huggingface.download(name)
    except Exception as error:
        _refuse_pipeline(name)
        raise ThinbitError(
            f"{name}: is neither a folder nor a model that the hub gave us. Check the name, the network and your login."
        ) from error


def _is_quantized(folder: Path) -> bool:
    return bool(read_manifest(folder) or foreign_config(folder)) or _has_quantized_layers(folder)


def _config(name: str, folder: Path) -> tuple[Any, Any]:
    """And the class that it names, if transformers has it."""
    claims.check_counts(folder / huggingface.CONFIG)
    with explained(f"{name}: its config cannot be used", "Check the model."):
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    return config, huggingface.class_of(folder)


def _dtype_for(config: Any, device: torch.device, dtype: str | None) -> str:
    fast_on_cpu = config.dtype == torch.bfloat16 and cpu_multiplies_bfloat16()
    return dtype or ("auto" if device.type != "cpu" or fast_on_cpu else "float32")


def _open_float(name: str, folder: Path, device: torch.device, dtype: str | None) -> Any:
    config, kind = _config(name, folder)
    if kind is None:
        causal_types = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.keys() - MODEL_FOR_MASKED_LM_MAPPING_NAMES.keys()
        kind = transformers.AutoModelForCausalLM if config.model_type in causal_types else transformers.AutoModel
    with explained(f"{name}: its weights cannot be loaded", "Download or copy it again."):
        claims.check_sizes(folder, from_config(kind, copy.deepcopy(config)))
        model, report = kind.from_pretrained(
            name,
            config=config,
            dtype=_dtype_for(config, device, dtype),
            output_loading_info=True,
            ignore_mismatched_sizes=True,
            trust_remote_code=False,
        )
    huggingface.check_loaded(name, model, report)
    return model.to(device).eval()


def _refuse_pipeline(name: str) -> None:
    if names_pipeline(name):
        raise ThinbitError(
            f"{name}: is a diffusers pipeline, and this command takes text models. `thinbit tune` gives its PSNR and "
            "--images, and `thinbit bench diffusion` its speed. Generate with it from Python."
        )


def _check_runs_on_text(name: str, folder: Path) -> None:
    if not runs_on_text(*_config(name, folder)):
        raise ThinbitError(
            f"{name}: is neither a causal language model nor a text encoder, so text alone cannot run it. "
            "`thinbit quantize` takes it without calibration. In Python, thinbit.autoquant takes its real inputs."
        )
    if Path(name).is_dir() and not huggingface.has_tokenizer(folder):
        raise ThinbitError(f"{name}: has no tokenizer. Save the model's tokenizer into this folder.")


def _has_quantized_layers(folder: Path) -> bool:
    """What `save_pretrained` writes for a quantized model has no manifest."""
    for file in folder.glob("model*.safetensors"):
        try:
            with safe_open(file, "pt") as opened:
                if any(name.endswith(".codes") for name in opened.keys()):  # noqa: SIM118
                    return True
        except (SafetensorError, OSError):
            return False
    return False
