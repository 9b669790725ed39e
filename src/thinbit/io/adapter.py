"""Opening a peft adapter's folder on its base model, which may be float or quantized."""

import importlib
import warnings
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from transformers import AutoModelForCausalLM

from thinbit.errors import ThinbitError, explained
from thinbit.files import as_path, read_json
from thinbit.io.folder import PLAN, SHARD_INDEX, WEIGHTS, has_safetensors
from thinbit.io.hub import huggingface
from thinbit.io.shards import Shards
from thinbit.io.text_model import ADAPTER_CONFIG, TextModel, is_hub_name, open_model, open_tokenizer
from thinbit.nn.adapters import PEFT_PREFIX
from thinbit.nn.plan import Plan
from thinbit.quantization.calibrate import FOLDED_INTO

ADAPTER_WEIGHTS = "adapter_model.safetensors"
TEXT_LAYERS = f"{PEFT_PREFIX}model.layers."


def open_with_adapter(name: str, base: str | None, device: str | None, dtype: str | None) -> TextModel:
    """As `open_model`, but `name` may be an adapter. `base` replaces the model that its config names."""
    folder = _adapter_folder(name)
    if folder is None:
        if base is not None:
            raise ThinbitError(f"`base`: is for an adapter, and {name} has no {ADAPTER_CONFIG}. Leave it out.")
        return open_model(name, device, dtype)
    with explained(f"{name}: is an adapter, which needs peft", "Install it: pip install peft", ImportError):
        peft = importlib.import_module("peft")
    if not (folder / ADAPTER_WEIGHTS).is_file():
        raise ThinbitError(f"{name}: has no {ADAPTER_WEIGHTS}. Save the adapter again, as safetensors.")
    config = read_json(folder / ADAPTER_CONFIG)
    config = config if isinstance(config, dict) else {}
    if config.get("task_type") not in (None, "CAUSAL_LM"):
        raise ThinbitError(f"{name}: is an adapter for {config['task_type']}, not for generating text (CAUSAL_LM).")
    named = _named_base(folder, config)
    if not (chosen := base or named):
        raise ThinbitError(f"the adapter's base is not named in {folder / ADAPTER_CONFIG}. `base` names one.")
    try:
        opened = open_model(chosen, device, dtype)
    except ThinbitError as error:
        raise ThinbitError(f"the adapter's base {error} `base` names another.") from error

    shards = Shards([folder / ADAPTER_WEIGHTS])
    stored = set(shards)
    opened = _as_trained(opened, stored)
    _add_tokens(opened.model, shards)
    advice = "Give the model that it was trained on as `base`."
    with explained(f"{name}: does not fit {opened.name}", advice), warnings.catch_warnings(action="ignore"):
        model = peft.PeftModel.from_pretrained(opened.model, folder, torch_device=str(opened.model.device))
        expected = peft.get_peft_model_state_dict(model, save_embedding_layers=False).keys()
    # peft at most warns of either, and the answers would be the base model's.
    for key in sorted(expected - stored):
        raise ThinbitError(f"{name}: lacks the tensor {key}, which it needs on {opened.name}. {advice}")
    for key in sorted(key for key in stored - expected if "lora_" in key):
        raise ThinbitError(f"{name}: {opened.name} has no place for its tensor {key}. {advice}")
    tokenizer = open_tokenizer(str(folder), folder) if huggingface.has_tokenizer(folder) else opened.tokenizer
    notes = _folding_notes([Path(named)] if named else [], opened.folder)
    return replace(opened, model=model.eval(), tokenizer=tokenizer, notes=notes)


def _add_tokens(model: Any, shards: Shards) -> None:
    """An adapter that was trained with added tokens holds the larger embedding table."""
    table = model.get_input_embeddings()
    name = next(name for name, module in model.named_modules() if module is table)
    for key in (f"{PEFT_PREFIX}{name}.weight", f"{PEFT_PREFIX}{name}.base_layer.weight"):
        if key in shards.entries and (rows := shards.entries[key].shape[0]) != table.num_embeddings:
            model.resize_token_embeddings(rows, mean_resizing=False)


def _folding_notes(named: list[Path], given: Path) -> tuple[str, ...]:
    """It cannot be refused: a base that was calibrated in memory and then trained on names its float model."""
    if given.resolve() in map(Path.resolve, named):
        return ()
    plans = [folder / PLAN for folder in (*named, given) if (folder / PLAN).is_file()]
    folded = [plan.parent for plan in plans if any(FOLDED_INTO in note for note in Plan.load(plan).notes)]
    if not folded:
        return ()
    return (
        f"Calibration rescaled the channels of {folded[0]}, so the answers are wrong unless the adapter was trained "
        "on this very base. To move an adapter between bases, make them with --no-fold.",
    )


def _as_trained(opened: TextModel, keys: set[str]) -> TextModel:
    """AutoModelForCausalLM takes only the language model out of some vision-language models, under other names."""
    model = opened.model
    composite = model.config.get_text_config() is not model.config and not hasattr(model.base_model, "layers")
    if not composite or not any(key.startswith(TEXT_LAYERS) for key in keys):
        return opened
    device, dtype = model.device, model.dtype
    model.to("meta")  # frees its memory first
    with explained(f"{opened.name}: its language model cannot be opened alone", "Give the adapter's own base."):
        text: Any = AutoModelForCausalLM.from_pretrained(opened.name, dtype=dtype, trust_remote_code=False)
    return replace(opened, model=text.to(device))


def _adapter_folder(name: str) -> Path | None:
    """None for anything else. A model with an adapter beside its own weights is a model."""
    from huggingface_hub import file_exists, snapshot_download, try_to_load_from_cache

    folder = as_path(name or "./")
    if is_hub_name(name):
        with suppress(Exception):  # `open_model` says what is wrong with the name or the network
            if isinstance(cached := try_to_load_from_cache(name, ADAPTER_CONFIG), str):
                folder = Path(cached).parent
            is_model = isinstance(try_to_load_from_cache(name, huggingface.CONFIG), str)
            if not is_model and file_exists(name, ADAPTER_CONFIG) and not file_exists(name, WEIGHTS):
                wanted = [ADAPTER_CONFIG, ADAPTER_WEIGHTS, SHARD_INDEX, *huggingface.TOKENIZER_FILES]
                folder = Path(snapshot_download(name, allow_patterns=wanted))
    return folder if name and (folder / ADAPTER_CONFIG).is_file() and not has_safetensors(folder) else None


def _named_base(folder: Path, config: dict[str, Any]) -> str | None:
    """A relative path was relative to where the adapter was trained, which is usually a folder above it."""
    base = config.get("base_model_name_or_path")
    if not isinstance(base, str) or not base:
        return None
    places = (parent / base for parent in (Path(), *folder.resolve().parents))
    return next((str(place) for place in places if (place / huggingface.CONFIG).is_file()), base)
