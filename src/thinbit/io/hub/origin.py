"""The folder or hub repository that a model came from. A saved folder is that one, with its weights replaced."""

import contextlib
import functools
import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from thinbit.errors import ThinbitError
from thinbit.files import read_json
from thinbit.formats.encoding import FLOAT_DTYPES
from thinbit.io import folder as folders
from thinbit.io.hub import companions, huggingface, names
from thinbit.io.shards import Shards


class Origin:
    def __init__(self, name: str) -> None:
        """`name` may be empty, or lead nowhere, for a model that was built from a config."""
        self.name, self.notes = name, list[str]()
        self.folder = None if not name else Path(name) if Path(name).is_dir() else _snapshot(name)

    @functools.cached_property
    def float_model(self) -> str | None:
        """Where the float model is, which `thinbit eval` compares with."""
        if not self.name or not Path(self.name).is_dir():
            return self.name or None
        return self._manifest["source"] if self._manifest else str(Path(self.name).resolve())

    @property
    def dtypes(self) -> dict[str, torch.dtype]:
        """Of each stored float tensor, under its name in the files. Empty for a quantized model."""
        if self._is_converted:
            return {}
        return {key: entry.dtype for key, entry in self._shards.entries.items() if entry.dtype in FLOAT_DTYPES}

    def unused_tensors(self, model: Any) -> dict[str, Tensor]:
        """The stored tensors that transformers does not load, such as a multi-token prediction (MTP) head."""
        if self.folder is None or not self._config:
            return {}
        config, shards, keys = self._config, self._shards, self._unused_keys(self.folder, model)
        if (self.folder / folders.UNUSED).is_file():
            shards = Shards([self.folder / folders.UNUSED])
            keys = list(shards)
        named = config.get("architectures") == [type(model).__name__]
        same_model = named or huggingface.class_of(self.folder) is type(model)
        quantized = self._is_quantized and any(shards.entries[key].dtype not in FLOAT_DTYPES for key in keys)
        if keys and (quantized or not same_model):
            self.notes.append(f"Not carried over from {self.name}: {len(keys)} unused tensors, such as {keys[0]}.")
            return {}
        return {key: shards[key] for key in keys}

    def mtp_tensors(self, model: Any) -> dict[str, Tensor]:
        """Those of the MTP head, whichever class the model was loaded as."""
        apart = self.folder and self.folder / folders.UNUSED
        shards = Shards([apart]) if apart and apart.is_file() else self._shards
        return {key: shards[key] for key in shards if names.is_mtp(key, model.config)}

    def carry_files(self, folder: Path, *, tokenizer: bool = True) -> dict[str, Any]:
        """Returns the manifest's fields. Raises OSError."""
        carried: list[str] = []
        if self.folder is not None:
            carried, notes = companions.carry(self.name, self.folder, folder, tokenizer=tokenizer)
            self.notes += notes
        return {"source": self.float_model, "carried": carried}

    def _unused_keys(self, folder: Path, model: Any) -> list[str]:
        # A quantized source's scales are not among the model's tensors either, so only listed keys count.
        if self._is_converted:
            listed = self._manifest.get("unused", ())
            return [key for key in self._shards if key in listed or names.is_mtp(key, model.config)]
        try:
            spare = names.place(huggingface.outline(folder, {}), self._shards, strict=False)[1] if self._shards else []
        except ThinbitError:  # transformers cannot build it from the folder alone
            return []
        return [key for key in spare if not any(re.search(pattern, key) for pattern in names.COMPUTED)]

    @property
    def _is_converted(self) -> bool:
        """thinbit wrote it, or another library quantized it."""
        return bool(self._manifest) or self._is_quantized

    @property
    def _is_quantized(self) -> bool:
        beside = self.folder and any((self.folder / name).is_file() for name in huggingface.QUANTIZATION_FILES)
        return bool(beside) or "quantization_config" in self._config

    @functools.cached_property
    def _config(self) -> dict[str, Any]:
        file = self.folder and self.folder / huggingface.CONFIG
        return dict(read_json(file)) if file and file.is_file() else {}

    @functools.cached_property
    def _manifest(self) -> dict[str, Any]:
        with contextlib.suppress(ThinbitError):
            return (self.folder and folders.read_manifest(self.folder)) or {}
        return {}

    @functools.cached_property
    def _shards(self) -> Shards:
        """Empty if the weights have been deleted since the model was loaded, or never were safetensors."""
        with contextlib.suppress(ThinbitError):
            return Shards(folders.weight_files(self.folder) if self.folder else [])
        return Shards([])


def _snapshot(repository: str) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    with contextlib.suppress(ValueError):  # not the name of a repository
        config = try_to_load_from_cache(repository, huggingface.CONFIG)
        return Path(config).parent if isinstance(config, str) else None
    return None
