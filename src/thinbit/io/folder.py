"""The files of a checkpoint folder: its manifest and its tensors."""

import json
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from thinbit.errors import ThinbitError, check_version, explained, first_line
from thinbit.files import check_writable, read_json, write_json
from thinbit.io import staging
from thinbit.nn.spill import bytes_of

VERSION = 1
MANIFEST = "thinbit.json"
PLAN = "plan.json"
WEIGHTS = "model.safetensors"
UNUSED = "unused.safetensors"
"""The source's tensors that the model does not load."""
SHARD_INDEX = "model.safetensors.index.json"
CHECKSUMS = "thinbit.crc32"
"""In the metadata of a safetensors file: a JSON object with the CRC-32 of each tensor's bytes."""
PIPELINE_INDEX = "model_index.json"
FIELD_TYPES = {
    "files": list,
    "aliases": dict,
    "transformers": dict | None,
    "diffusers": dict | None,
    "pipeline": dict | None,
    "source": str | None,
}


def read_manifest(folder: Path) -> dict[str, Any] | None:
    path = folder / MANIFEST
    if not path.is_file():
        return None
    manifest = read_json(path)
    if not isinstance(manifest, dict) or manifest.get("format") != "thinbit":
        raise ThinbitError(f"{path}: not a thinbit manifest. Give a folder written by thinbit.save.")
    check_version(path, manifest.get("version"), VERSION)
    whole = all(isinstance(manifest.get(key), kind) for key, kind in FIELD_TYPES.items())
    if not whole or not all(isinstance(name, str) for name in (*manifest["files"], *manifest["aliases"].values())):
        raise ThinbitError(f"{path}: is damaged. Save the model again.")
    return manifest


def write_manifest(folder: Path, fields: Mapping[str, Any]) -> None:
    """Comes last, since it lists the other files. Raises OSError."""
    files = sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*"))
    write_json(folder / MANIFEST, {"format": "thinbit", "version": VERSION, **fields, "files": files})


def write_pretrained(value: Any, folder: Path) -> None:
    """A tokenizer or a scheduler, in its library's own files. Raises OSError."""
    try:
        value.save_pretrained(folder)
    except Exception as error:  # the tokenizers library reports a full disk as a plain Exception
        raise OSError(first_line(error)) from error


def recover(folder: Path) -> None:
    """After a killed save. Leftovers that cannot be touched matter only if the checkpoint is among them."""
    try:
        staging.recover(folder)
    except OSError as error:
        if not (folder / MANIFEST).is_file():
            raise ThinbitError(
                f"{folder}: a save to it was cut off, and its files cannot be moved back from {error.filename} "
                f"({first_line(error)}). Run this again with the right to write there."
            ) from error


def refuse_gguf(path: Path) -> None:
    if (path.suffix.lower() == ".gguf" and path.is_file()) or (read_manifest(path) or {}).get("layout") == "gguf":
        raise ThinbitError(f"{path}: is GGUF, which llama.cpp runs and thinbit does not read. Give the float model.")


def check_output(folder: Path) -> None:
    """Only a new folder, an empty one, or one that holds nothing but an earlier checkpoint may be written."""
    check_writable(folder)
    recover(folder)
    try:
        manifest = read_manifest(folder)
    except ThinbitError:
        manifest = None
    ours = {MANIFEST, *manifest["files"]} if manifest else set()
    with explained(f"{folder}: cannot be used", "Choose another output.", OSError):
        foreign = next(_foreign(folder, "", ours), None) if folder.exists() else None
    if foreign:
        raise ThinbitError(
            f"{folder}: holds '{foreign}', which is not part of a thinbit checkpoint. Choose a new or empty folder."
        )


def _foreign(folder: Path, prefix: str, ours: set[str]) -> Iterator[str]:
    """A folder that is listed without its content is ours as a whole."""
    for entry in sorted(folder.iterdir()):
        name = prefix + entry.name
        if name not in ours and not staging.matches(entry.name, staging.LITTER if prefix else staging.KEPT):
            yield name
        elif entry.is_dir() and any(known.startswith(f"{name}/") for known in ours):
            yield from _foreign(entry, f"{name}/", ours)


def write_tensors(path: Path, tensors: Mapping[str, Tensor], *, share: bool = True) -> dict[str, str]:
    """`share` stores tied tensors once. Returns the name that each of the others is stored under. Raises OSError."""
    stored: dict[str, Tensor] = {}
    aliases: dict[str, str] = {}
    names: dict[object, str] = {}
    storages: set[object] = set()
    for name, tensor in tensors.items():
        tensor = tensor.resolve_conj().resolve_neg()
        identity = (tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride())
        if share and tensor.numel() and names.setdefault(identity, name) != name:
            aliases[name] = names[identity]
            continue
        storage = (tensor.device, tensor.untyped_storage().data_ptr())
        # Slices of one storage, such as q, k and v, are not ties. safetensors takes them only as copies.
        stored[name] = tensor.contiguous().to("cpu", copy=True) if storage in storages else tensor.contiguous()
        storages.add(storage)
    checksums = json.dumps({name: checksum(tensor) for name, tensor in stored.items()}, sort_keys=True)
    try:
        save_file(stored, path, metadata={"format": "pt", CHECKSUMS: checksums})
    except SafetensorError as error:
        raise OSError(first_line(error)) from error
    except KeyError as error:
        raise ThinbitError(f"model: safetensors cannot hold its tensors of {error}. Convert them.") from error
    _sort_metadata(path)
    path.chmod(path.parent.stat().st_mode & 0o666)  # safetensors makes its file private to the user
    return aliases


def write_unused(folder: Path, tensors: Mapping[str, Tensor]) -> None:
    """In a file that no loader opens. An export made from this checkpoint gets them back. Raises OSError."""
    if tensors:
        write_tensors(folder / UNUSED, tensors)


def checksum(tensor: Tensor) -> int:
    return zlib.crc32(bytes_of(tensor.detach().cpu())) if tensor.numel() else 0


def _sort_metadata(path: Path) -> None:
    """safetensors writes its keys in a random order, and the same model should give the same file."""
    with path.open("rb+") as file:
        length = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(length))
        header["__metadata__"] = dict(sorted(header["__metadata__"].items()))
        content = json.dumps(header, separators=(",", ":"), ensure_ascii=False).encode()
        assert len(content) <= length
        file.seek(8)
        file.write(content.ljust(length))


def has_safetensors(folder: Path) -> bool:
    return (folder / WEIGHTS).is_file() or (folder / SHARD_INDEX).is_file()


def shard_files(folder: Path) -> set[Path]:
    """As the folder's index names them."""
    try:
        return set(map(Path, read_json(folder / SHARD_INDEX)["weight_map"].values()))
    except (KeyError, TypeError, AttributeError) as error:
        raise ThinbitError(f"{folder / SHARD_INDEX}: is damaged. Save the model again.") from error


def weight_files(path: Path) -> list[Path]:
    """One file, or those of a folder with one file or transformers' shards."""
    files = [path / WEIGHTS if path.is_dir() else path]
    if (path / SHARD_INDEX).is_file() and not files[0].is_file():  # an index can outlive its shards
        files = [path / shard.name for shard in shard_files(path)]
    for file in files:
        if not file.is_file():
            raise ThinbitError(f"{path}: has no {file.name}. Give the model's whole folder.")
    return sorted(set(files))
