"""The transformers side of a checkpoint: config, tokenizer, and a model without weights.

transformers takes seconds to import, so only the functions that need it import it.
"""

import copy
import glob
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from thinbit.compat.modules import non_persistent_buffers, own_buffers
from thinbit.compat.transformers import attention_implementation, float32_patterns, from_config
from thinbit.errors import ThinbitError, explained
from thinbit.files import read_json
from thinbit.io.folder import MANIFEST, PLAN, SHARD_INDEX, UNUSED, WEIGHTS, has_safetensors, shard_files
from thinbit.io.hub import claims, embedding, names
from thinbit.io.hub.ties import PARTS
from thinbit.nn.experts import STACKS, is_experts
from thinbit.nn.layers import Quantized

METHOD = "thinbit"
CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
QUANTIZATION_FILES = ("hf_quant_config.json", "quantize_config.json")
"""Where some quantizers put their settings, in place of the config."""
VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.*", "*piece*.model", "*.spm", "tekken.json")
TOKENIZER_FILES = (
    *VOCABULARY_FILES,
    "tokenizer_config.json",
    "merges.txt",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.*",
    "bpe.codes",
    "additional_chat_templates/*",
)
MAX_BUFFER_BYTES = 1 << 20


def is_pretrained(model: nn.Module) -> bool:
    return any(kind.__name__ == "PreTrainedModel" and _is_theirs(kind) for kind in type(model).__mro__)


def has_tokenizer(folder: Path) -> bool:
    return any(next(folder.glob(pattern), None) for pattern in VOCABULARY_FILES)


def write_config(
    model: Any, folder: Path, quantization: Mapping[str, Any] | None, dtype: torch.dtype | None = None
) -> dict[str, Any]:
    """Returns what `empty_model` needs beyond the config."""
    config = copy.deepcopy(model.config)
    earlier = getattr(config, "quantization_config", None) or {}
    if quantization is not None:
        config.quantization_config = dict(quantization)
    elif dict(earlier).get("quant_method") == METHOD:
        del config.quantization_config
    config.architectures, config.dtype = [type(model).__name__], dtype or model.dtype
    config.to_json_file(folder / CONFIG)
    if getattr(model, "generation_config", None) is not None:
        model.generation_config.to_json_file(folder / GENERATION_CONFIG)
    attention = attention_implementation(model.config)
    return {
        "class": type(model).__name__ if _is_theirs(type(model)) else None,
        "attention": attention if attention in ("eager", "sdpa") else None,
    }


def download(repository: str) -> Path:
    """A hub model's config, tokenizer, pooling and safetensors, and no code. Without a network, what is cached."""
    from huggingface_hub import hf_hub_download, snapshot_download

    folder = Path(hf_hub_download(repository, CONFIG)).parent
    wanted = [GENERATION_CONFIG, MANIFEST, PLAN, WEIGHTS, UNUSED, SHARD_INDEX, embedding.MODULES]
    wanted += [*QUANTIZATION_FILES, *TOKENIZER_FILES]
    try:
        snapshot_download(repository, revision=folder.name, allow_patterns=wanted)
        listed = [f"{glob.escape(module)}/*" for module in embedding.module_folders(folder)]
        if not (folder / WEIGHTS).is_file() and (folder / SHARD_INDEX).is_file():
            listed += [glob.escape(shard.as_posix()) for shard in shard_files(folder)]
        if listed:
            snapshot_download(repository, revision=folder.name, allow_patterns=listed)
    except Exception:
        if not has_safetensors(folder):
            raise
    return folder


def computed_buffers(model: nn.Module) -> Iterator[tuple[str, nn.Module, str, Tensor]]:
    """The buffers that a `state_dict` leaves out, as (dotted name, module, own name, tensor)."""
    for path, module in model.named_modules():
        for name in sorted(non_persistent_buffers(module)):
            buffer = own_buffers(module).get(name)
            if buffer is not None and not (isinstance(module, Quantized) and buffer is module.like):
                yield f"{path}.{name}".lstrip("."), module, name, buffer


def buffers_to_keep(model: nn.Module) -> dict[str, Tensor]:
    """`.to(dtype)` rounds buffers such as RoPE's frequencies, so computing them again would change the logits."""
    kept = {}
    for path, module, name, buffer in computed_buffers(model):
        if buffer.is_floating_point() and buffer.nbytes <= MAX_BUFFER_BYTES:
            # Dynamic RoPE stretches its frequencies for a long input, and a loaded model would not know to undo that.
            stretched = getattr(module, "max_seq_len_cached", 0) != getattr(module, "original_max_seq_len", 0)
            kept[path] = getattr(module, f"original_{name}", buffer) if stretched else buffer
    return kept


def change_dtype(model: nn.Module, dtype: torch.dtype) -> None:
    """As if `from_pretrained` had been given `dtype`, which leaves computed buffers and a few tensors in float32."""
    if getattr(model, "dtype", None) != dtype:
        buffers = list(computed_buffers(model))
        wide = [(tensor, tensor.data) for tensor in _kept_in_float32(model, dtype)]
        model.to(dtype)
        for tensor, values in wide:
            tensor.data = values.float()
        for _, module, name, buffer in buffers:
            if buffer.dtype == torch.float32:
                own_buffers(module)[name] = buffer


def outline(folder: Path, details: Mapping[str, Any], *, float_config: bool = False, dtype: Any = None) -> Any:
    """The model on the meta device. `float_config` drops another library's `quantization_config`."""
    import transformers

    claims.check_counts(folder / CONFIG)
    with (
        explained(f"{folder}: its config cannot be used", "Save the model again."),
        explained(f"{folder}: needs another package", "Install it.", ImportError),
    ):
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        kind: Any = model_class(details["class"]) if "class" in details else class_of(folder)
        for each in (config, config.get_text_config(decoder=True)) if float_config else ():
            vars(each).pop("quantization_config", None)
        if kind is None:
            raise ThinbitError(f"{folder}: its model class is not in transformers. Use thinbit.load(path, model).")
        # sdpa is the default, and asking for it fails where one part of a model lacks it, as TrOCR's decoder does.
        attention = "eager" if details.get("attention") == "eager" else None
        dtype = dtype or config.dtype or (torch.bfloat16 if float_config else torch.float32)
        model = from_config(kind, config, attn_implementation=attention, dtype=dtype)
        if (folder / GENERATION_CONFIG).is_file() and model.can_generate():
            model.generation_config = transformers.GenerationConfig.from_pretrained(folder)
        elif model.can_generate():  # older models keep these settings in their config, which drops them
            known = vars(transformers.GenerationConfig()).keys()
            settings = {key: value for key, value in read_json(folder / CONFIG).items() if key in known}
            vars(model.generation_config).update(settings)
    claims.check_sizes(folder, model)
    keep_in_float32(model, dtype)
    return model


def keep_in_float32(model: Any, dtype: torch.dtype) -> None:
    """The tensors that `from_pretrained` would not narrow, for a model on the meta device."""
    for tensor in _kept_in_float32(model, dtype):
        tensor.data = tensor.data.float()


def _kept_in_float32(model: Any, dtype: torch.dtype) -> list[Tensor]:
    patterns = [pattern.replace("*", ".*") for pattern in float32_patterns(model, dtype)]
    tensors = (*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False))
    return [each for name, each in tensors if each.is_floating_point() and any(re.search(p, name) for p in patterns)]


def empty_model(
    folder: Path,
    details: Mapping[str, Any],
    buffers: Mapping[str, Tensor],
    device: torch.device,
    *,
    float_config: bool = False,
) -> nn.Module:
    """The model with its parameters on the meta device, and its computed buffers on `device`."""
    model: nn.Module = outline(folder, details, float_config=float_config)
    compute_buffers(model, buffers, device)
    return model.eval()


def compute_buffers(model: Any, buffers: Mapping[str, Tensor], device: torch.device) -> None:
    """For a model on the meta device. The stored `buffers` take the place of the computed ones."""
    for _, module, name, buffer in computed_buffers(model):
        own_buffers(module)[name] = torch.zeros_like(buffer, device=device)
    with torch.random.fork_rng(devices=[]):
        model.initialize_weights()  # computes the buffers, and costs nothing for parameters on meta
    for path, module, name, buffer in computed_buffers(model):
        if path in buffers and buffers[path].shape == buffer.shape:
            own_buffers(module)[name] = buffers[path]


def with_current_names(model: Any, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """transformers renames modules between versions, and `save_pretrained` writes their first names."""
    modules = {name for name, _ in model.named_modules(remove_duplicate=False)}
    modules |= {f"{name}.{stack}" for name, module in model.named_modules() if is_experts(module) for stack in STACKS}
    own = {name for name, _ in (*model.named_parameters(remove_duplicate=False), *model.named_buffers())}

    def is_placed(name: str) -> bool:
        path, _, last = name.rpartition(".")
        return name in own or (path in modules and last in (*PARTS, "weight", "bias", "positions"))

    if all(map(is_placed, tensors)):
        return tensors
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightRenaming

    split = [name for name in tensors if names.EXPERT.search(name) and name.rpartition(".")[0] not in modules]
    for name, pieces in names.place(model, split, strict=False)[0].items() if split else ():
        if pieces.stacked:  # float experts, which it writes one by one
            tensors[name] = torch.stack([torch.cat([tensors.pop(key) for key in keys]) for keys in pieces.keys])
    renamings = [entry for entry in get_model_conversion_mapping(model) if isinstance(entry, WeightRenaming)]

    def current(name: str) -> str:
        renamed = name
        for renaming in renamings:
            renamed, _ = renaming.rename_source_key(renamed)
        return renamed if not is_placed(name) and is_placed(renamed) else name

    return {current(name): tensor for name, tensor in tensors.items()}


def check_loaded(name: str, model: Any, report: dict[str, Any]) -> None:
    """from_pretrained only warns of these, and returns another model than the stored one."""
    advice = "Check that its config and weights belong together."
    for key, *_ in sorted(report["mismatched_keys"]):
        raise ThinbitError(
            f"{name}: its tensor {key} has another shape than its config says. {advice} A thinbit checkpoint must be "
            f"a local folder with its {MANIFEST}."
        )
    for key in sorted(key for key in report["missing_keys"] if not re.search(names.TRAINING_ONLY, key)):
        raise ThinbitError(f"{name}: lacks the tensor {key}, which {type(model).__name__} needs. {advice}")
    # Spare heads are usual. Spare layers, whose names differ from the model's only in a number, are not.
    kinds = {re.sub(r"\d+", "", key) for key in model.state_dict()}
    spare = (key for key in report["unexpected_keys"] if not names.is_mtp(key, model.config))
    for key in sorted(key for key in spare if re.sub(r"\d+", "", key) in kinds):
        raise ThinbitError(f"{name}: its config leaves out the tensor {key}. {advice}")


def check_finite(name: str, model: nn.Module) -> None:
    for key, parameter in model.named_parameters():
        if parameter.is_floating_point() and parameter.numel() and parameter.detach().amax().isnan():
            raise ThinbitError(f"{name}: its tensor {key} holds NaN. Repair the checkpoint.")


def class_of(folder: Path) -> type | None:
    """The class that the folder's weights are for, if transformers has it.

    An embedding model's config often still names the class with a head that it was trained from.
    """
    from transformers.models.auto.modeling_auto import MODEL_MAPPING_NAMES

    config = read_json(folder / CONFIG)
    name = str((config.get("architectures") or [None])[0])
    has_head = "For" in name or name.endswith("HeadModel")
    if has_head and "quantization_config" not in config and embedding.is_embedding_model(folder):
        return model_class(MODEL_MAPPING_NAMES.get(config.get("model_type"))) or model_class(name)
    return model_class(name)


def model_class(name: object) -> type | None:
    import transformers

    kind = getattr(transformers, name, None) if isinstance(name, str) else None
    return kind if isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel) else None


def _is_theirs(kind: type) -> bool:
    return kind.__module__.startswith("transformers.")
