"""Opening the command line's MODEL: a hub name or a folder, of a causal language model or a text encoder."""

import sys
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import SafetensorError, safe_open
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, MODEL_FOR_MASKED_LM_MAPPING_NAMES

from thinbit.errors import ThinbitError, first_line, refusing
from thinbit.files import as_path
from thinbit.io import huggingface
from thinbit.io.checkpoint import load
from thinbit.io.folder import PLAN, read_manifest
from thinbit.io.pipeline_source import names_pipeline
from thinbit.measure.device import checked_device, cpu_multiplies_bfloat16


@dataclass(frozen=True)
class TextModel:
    name: str
    model: Any
    tokenizer: Any
    source: str | None
    """For a thinbit checkpoint, the float model that it was made from."""

    @property
    def causal(self) -> bool:
        config = self.model.config
        decodes = getattr(config, "is_decoder", False) or getattr(config, "causal", False)
        if config.model_type in MODEL_FOR_MASKED_LM_MAPPING_NAMES and not decodes:  # the class serves both ways
            return False
        return (
            bool(self.model.can_generate()) and type(self.model).__name__ in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values()
        )

    def running(self) -> AbstractContextManager[None]:
        advice = "Check that its tokenizer is its own, and that its --dtype does not overflow."
        return refusing(f"{self.name}: fails on this text", advice)


def open_model(name: str, device: str | None, dtype: str | None) -> TextModel:
    """The default device is the GPU if there is one. The default dtype is the stored one, unless the CPU lacks it."""
    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()
    target = checked_device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
    folder = as_path(name or "./")
    if name and folder.is_dir():
        name = str(folder)
        _refuse_pipeline(name)
        if not (folder / huggingface.CONFIG).is_file():
            raise ThinbitError(f"{name}: has no {huggingface.CONFIG}. Give a model's folder or its hub name.")
        if not huggingface.has_tokenizer(folder):
            raise ThinbitError(f"{name}: has no tokenizer. Save the model's tokenizer into this folder.")
    elif folder.exists() or name.startswith((".", "/", "~")) or name.count("/") > 1 or not name:
        raise ThinbitError(f"{name or 'MODEL'}: no such folder. Give a model's folder or its hub name.")

    manifest = read_manifest(folder) if folder.is_dir() else None
    for file in manifest["files"] if manifest else ():
        if file != PLAN and not (folder / file).exists():
            raise ThinbitError(f"{name}: has lost its {file}. Copy the whole folder again.")
    if manifest or (folder.is_dir() and _has_quantized_layers(folder)):
        model: Any = load(folder, device=target)
        _check_kind(name, model.config, type(model))
        if dtype:
            huggingface.change_dtype(model, getattr(torch, dtype))
    else:
        model = _open_float(name, target, dtype)
    huggingface.check_finite(name, model)
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except Exception as error:
        raise ThinbitError(f"{name}: its tokenizer cannot be loaded ({first_line(error)}). Check its files.") from error
    return TextModel(name, model, tokenizer, manifest["source"] if manifest else None)


def _open_float(name: str, device: torch.device, dtype: str | None) -> Any:
    try:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    except Exception as error:
        _refuse_pipeline(name)
        if Path(name).is_dir() or not isinstance(error, OSError):
            raise ThinbitError(f"{name}: its config cannot be used ({first_line(error)}). Check the model.") from error
        raise ThinbitError(
            f"{name}: is neither a folder nor a model that the hub gave us. Check the name, the network and your login."
        ) from error
    if getattr(config, "quantization_config", None):
        raise ThinbitError(f"{name}: is already quantized by another library. Give the float model.")
    kind: Any = huggingface.model_class((config.architectures or [None])[0])
    _check_kind(name, config, kind)
    if kind is None:
        causal = (
            config.model_type in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.keys() - MODEL_FOR_MASKED_LM_MAPPING_NAMES.keys()
        )
        kind = transformers.AutoModelForCausalLM if causal else transformers.AutoModel
    fast_on_cpu = config.dtype == torch.bfloat16 and cpu_multiplies_bfloat16()
    dtype = dtype or ("auto" if device.type != "cpu" or fast_on_cpu else "float32")
    try:
        model, report = kind.from_pretrained(
            name, config=config, dtype=dtype, output_loading_info=True, ignore_mismatched_sizes=True
        )
    except Exception as error:
        raise ThinbitError(
            f"{name}: its weights cannot be loaded ({first_line(error)}). Download or copy it again."
        ) from error
    huggingface.check_loaded(name, model, report)
    return model.to(device).eval()


def _refuse_pipeline(name: str) -> None:
    if names_pipeline(name):
        raise ThinbitError(
            f"{name}: is a diffusers pipeline, and this command takes text models. `thinbit tune` gives its PSNR and "
            "--images, and `thinbit bench diffusion` its speed. Draw with it from Python."
        )


def _check_kind(name: str, config: Any, kind: Any) -> None:
    if getattr(config, "is_encoder_decoder", False) or getattr(kind, "main_input_name", "input_ids") != "input_ids":
        raise ThinbitError(
            f"{name}: is neither a causal language model nor a text encoder. Use thinbit.autoquant from Python."
        )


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
