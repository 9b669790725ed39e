"""Writing a transformers model's weights one after another, and the names of the formats."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from torch import Tensor

from thinbit.errors import ThinbitError, suggestion
from thinbit.formats.encoded import Encoded
from thinbit.io.checkpoint.restore import site_tensors
from thinbit.io.folder import write_unused
from thinbit.io.foreign import compressed
from thinbit.io.hub import huggingface
from thinbit.io.shards import ShardWriter
from thinbit.nn.quantize import Choice
from thinbit.nn.sites import Site

OWN, COMPRESSED, GGUF = huggingface.METHOD, compressed.METHOD, "gguf"
FORMATS = (OWN, COMPRESSED, GGUF)


class Writer(Protocol):
    """Its sites are those of a float model on the meta device."""

    notes: list[str]

    def add_floats(self, out: ShardWriter, tensors: Mapping[str, Tensor]) -> None: ...

    def add(self, out: ShardWriter, site: Site, weights: Sequence[Encoded]) -> None: ...

    def add_unused(self, out: ShardWriter, tensors: Mapping[str, Tensor]) -> None: ...

    def quantization_config(self) -> dict[str, Any] | None: ...


def checked_format(format: object) -> str:
    if format not in FORMATS:
        hint = suggestion(str(format), FORMATS)
        raise ThinbitError(f"format: expected '{OWN}', '{COMPRESSED}' or '{GGUF}', not {format!r}.{hint}")
    return str(format)


class OwnWriter:
    def __init__(self, choices: Mapping[Site, Choice]) -> None:
        self.choices, self.notes = choices, list[str]()

    def add_floats(self, out: ShardWriter, tensors: Mapping[str, Tensor]) -> None:
        out.add(tensors)

    def add(self, out: ShardWriter, site: Site, weights: Sequence[Encoded]) -> None:
        out.add(site_tensors(site, *self.choices[site], weights))

    def add_unused(self, out: ShardWriter, tensors: Mapping[str, Tensor]) -> None:
        write_unused(out.folder, tensors)

    def quantization_config(self) -> dict[str, Any] | None:
        return {"quant_method": OWN} if self.choices else None
