"""Reading and writing the safetensors files of a model one tensor at a time, in bounded memory."""

import json
import math
import struct
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from thinbit.errors import ThinbitError, explained
from thinbit.files import write_json
from thinbit.io.folder import CHECKSUMS, SHARD_INDEX, WEIGHTS, checksum, write_tensors
from thinbit.nn.spill import bytes_of

SHARD_BYTES = 128 << 20
DTYPES = {
    **{"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16},
    **{"F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2, "F8_E8M0": torch.float8_e8m0fnu},
    **{"I64": torch.int64, "I32": torch.int32, "I16": torch.int16, "I8": torch.int8},
    **{"U64": torch.uint64, "U32": torch.uint32, "U16": torch.uint16, "U8": torch.uint8, "BOOL": torch.bool},
    **{"F8_E4M3FNUZ": torch.float8_e4m3fnuz, "F8_E5M2FNUZ": torch.float8_e5m2fnuz, "C64": torch.complex64},
}


@dataclass(frozen=True)
class Entry:
    file: Path
    offset: int
    shape: tuple[int, ...]
    dtype: torch.dtype
    checksum: int | None
    """None in the files of other libraries, and of earlier versions."""

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class Shards(Mapping[str, Tensor]):
    """Each lookup reads the tensor anew. Mapping the files would count all that was read as the process's memory."""

    def __init__(self, files: Sequence[Path]) -> None:
        self.entries: dict[str, Entry] = {}
        for file in files:
            for name, entry in _header(file).items():
                if (other := self.entries.setdefault(name, entry)) is not entry:
                    raise ThinbitError(f"{name}: is in both {other.file} and {file.name}. Copy the model again.")

    def __getitem__(self, name: str) -> Tensor:
        entry = self.entries[name]
        tensor = torch.empty(entry.shape, dtype=entry.dtype, device="cpu")
        with explained(f"{entry.file}: cannot be read", "Copy it again.", OSError), entry.file.open("rb") as file:
            file.seek(entry.offset)
            if entry.nbytes and file.readinto(bytes_of(tensor)) != entry.nbytes:
                raise OSError("it has become shorter")
        if entry.checksum is not None and entry.checksum != checksum(tensor):
            raise ThinbitError(f"{entry.file}: its tensor {name} fails its checksum, so it is damaged. Copy it again.")
        return tensor

    def __contains__(self, name: object) -> bool:
        return name in self.entries

    def __iter__(self) -> Iterator[str]:
        return iter(self.entries)

    def __len__(self) -> int:
        return len(self.entries)


class ShardWriter:
    """Writes a file whenever enough has been added. Raises OSError."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._waiting: dict[str, Tensor] = {}
        self._written: list[list[str]] = []
        self._bytes = 0

    def add(self, tensors: Mapping[str, Tensor]) -> None:
        for name, tensor in tensors.items():
            self._waiting[name] = tensor.detach().to("cpu", copy=tensor.untyped_storage().nbytes() > tensor.nbytes)
            if sum(each.nbytes for each in self._waiting.values()) >= SHARD_BYTES:
                self._flush()

    def finish(self) -> None:
        if self._waiting or not self._written:
            self._flush()
        count, files = len(self._written), dict[str, str]()
        for index, names in enumerate(self._written):
            name = WEIGHTS if count == 1 else f"model-{index + 1:05}-of-{count:05}.safetensors"
            (self.folder / f"{index}.part").rename(self.folder / name)
            files |= dict.fromkeys(names, name)
        if count > 1:
            write_json(self.folder / SHARD_INDEX, {"metadata": {"total_size": self._bytes}, "weight_map": files})

    def _flush(self) -> None:
        write_tensors(self.folder / f"{len(self._written)}.part", self._waiting, share=False)
        self._written.append(list(self._waiting))
        self._bytes += sum(tensor.nbytes for tensor in self._waiting.values())
        self._waiting = {}


def _header(file: Path) -> dict[str, Entry]:
    fault = f"{file}: is truncated or not a safetensors file, so it cannot be loaded"
    failure = explained(fault, "Copy or save it again.", SafetensorError, OSError)
    with failure, safe_open(file, "np"), file.open("rb") as opened:  # safetensors checks every size against the file's
        (length,) = struct.unpack("<Q", opened.read(8))
        header = json.loads(opened.read(length))
    with explained(f"{file}: its checksums are damaged", "Copy it again.", ValueError, TypeError):
        checksums = dict(json.loads((header.pop("__metadata__", None) or {}).get(CHECKSUMS, "{}")))
    for name, entry in header.items():
        if entry["dtype"] not in DTYPES:
            raise ThinbitError(f"{name}: has the type {entry['dtype']}, which thinbit does not read. Convert it.")
    return {
        name: Entry(
            file,
            8 + length + entry["data_offsets"][0],
            tuple(entry["shape"]),
            DTYPES[entry["dtype"]],
            checksums.get(name),
        )
        for name, entry in header.items()
    }
