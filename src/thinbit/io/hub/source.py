"""A transformers checkpoint that is read weight by weight: its model on the meta device, and where each value is."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from thinbit.compat.transformers import IGNORED_MISSING, IGNORED_SPARE
from thinbit.errors import ThinbitError
from thinbit.formats.cutting import join_rows
from thinbit.formats.encoded import Encoded
from thinbit.formats.encoding import FLOAT_DTYPES
from thinbit.formats.schemes import Scheme
from thinbit.formats.stacked import Stacked
from thinbit.io.foreign.packed import Packed, in_one_scheme, lacking
from thinbit.io.hub import names
from thinbit.io.hub.claims import ADVICE
from thinbit.io.hub.ties import untie
from thinbit.io.shards import Shards
from thinbit.nn.sites import Site


class Source:
    def __init__(self, folder: Path, model: Any, shards: Shards, packed: Mapping[str, Packed] | None = None) -> None:
        """`packed` has another library's quantized weights, under the names of the float ones. Reads only headers."""
        self.folder, self.model, self.shards, self.packed = folder, model, shards, packed or {}
        taken = {key for weight in self.packed.values() for key in weight.keys}
        self.placed, spare = names.place(model, [*(key for key in shards if key not in taken), *self.packed])
        self._check_spare(spare)
        untie(model, _Placed(self))
        self.state: dict[str, Tensor] = model.state_dict(keep_vars=True)
        stored = {id(self.state[name]): name for name in self.placed}
        ignored = (names.TRAINING_ONLY, *(getattr(model, IGNORED_MISSING, None) or ()))
        for name, tensor in self.state.items():
            if id(tensor) not in stored:
                if any(re.search(pattern, name) for pattern in ignored):
                    raise names.NotStreamable(f"{name}: transformers computes this tensor as it loads")
                raise ThinbitError(f"{folder}: lacks the tensor {name}, which {type(model).__name__} needs. {ADVICE}")
            self.placed.setdefault(name, self.placed[stored[id(tensor)]])
            self._check_shapes(name)

    def is_packed(self, name: str) -> bool:
        keys = [key for each in self.placed[name].keys for key in each]
        if len({key in self.packed for key in keys}) > 1:
            raise ThinbitError(f"{name}: only some of these experts are quantized, which thinbit lacks.")
        return keys[0] in self.packed

    def floats(self, name: str, *, as_stored: bool = False) -> Tensor:
        """In the model's dtype, unless `as_stored`."""
        pieces, like = self.placed[name], self.state[name]
        dtype = self.shards.entries[pieces.keys[0][0]].dtype if as_stored else like.dtype
        if pieces.stacked:
            tensor = torch.empty_like(like, device="cpu", dtype=dtype)
            for index, matrix in enumerate(self._matrices(name)):
                tensor[index] = matrix
        else:
            tensor = self.shards[pieces.keys[0][0]].to(dtype)
        if tensor.is_floating_point() and tensor.numel() and tensor.amax().isnan():
            raise ThinbitError(f"{self.folder}: its tensor {name} holds NaN. Repair the checkpoint.")
        return tensor

    def matrices(self, site: Site) -> Iterator[Tensor]:
        """A float weight, or each expert's in turn, as [out, in]. It becomes float32 later, a few rows at a time."""
        dtype = site.weight.dtype
        for matrix in [self.floats(key_of(site), as_stored=True)] if site.kernel_size else self._matrices(key_of(site)):
            exact = torch.promote_types(matrix.dtype, dtype) == dtype
            yield site.as_matrix(matrix).to(matrix.dtype if exact else dtype)

    def encoded(self, site: Site) -> tuple[Scheme, list[Encoded]]:
        """The `weights` of a site that `is_packed`."""
        places = [self.placed[key_of(each)] for each in site.weights]
        if not any(pieces.stacked for pieces in places):
            pairs = zip(site.weights, places, strict=True)
            whole = [self.packed[pieces.keys[0][0]].read(site, each.shape) for each, pieces in pairs]
            return whole[0][0], [weight for _, weight in whole]
        found = [
            self.packed[key].read(site, (each.shape[1] // len(keys), each.shape[2]))
            for each, pieces in zip(site.weights, places, strict=True)
            for keys in pieces.keys
            for key in keys
        ]
        matrices = iter(in_one_scheme(site.label, [weight for _, weight in found]))
        joined = [[join_rows([next(matrices) for _ in keys]) for keys in pieces.keys] for pieces in places]
        if len({scheme.activations for scheme, _ in found}) > 1 or any(None in each for each in joined):
            lacking(site.label, "experts whose gate and up differ in their activations or their nvfp4 tensor scale")
        experts = [list(filter(None, each)) for each in joined]
        if experts[0][0].spec != experts[1][0].spec:  # joining gave each row of gate and up its own scale
            experts[1] = [weight.take(slice(None)) for weight in experts[1]]
        weights: list[Encoded] = [Stacked.of(len(each), each) for each in experts]
        return Scheme(weights[0].spec, found[0][0].activations), weights

    def _matrices(self, name: str) -> Iterator[Tensor]:
        for keys in self.placed[name].keys:
            tensor = self.shards[keys[0]] if len(keys) == 1 else torch.cat([self.shards[key] for key in keys])
            yield from tensor if tensor.dim() == 3 else [tensor.t() if self.placed[name].transposed else tensor]

    def _check_shapes(self, name: str) -> None:
        pieces = self.placed[name]
        like = self.state[name].mT if pieces.transposed else self.state[name]
        shape = (like.shape[1] // len(pieces.keys[0]), like.shape[2]) if pieces.stacked else tuple(like.shape)
        for key in (key for each in pieces.keys for key in each if key not in self.packed):
            entry = self.shards.entries[key]
            if entry.shape != shape:
                raise ThinbitError(
                    f"{self.folder}: its tensor {key} has another shape than its config says: {entry.shape}, "
                    f"not {shape}. {ADVICE}"
                )
            if like.is_floating_point() and entry.dtype not in FLOAT_DTYPES:
                raise ThinbitError(f"{self.folder}: its tensor {key} is {entry.dtype}, but has no scales. {ADVICE}")

    def _check_spare(self, keys: list[str]) -> None:
        """In a float checkpoint spare heads are usual, but spare layers are not."""
        ignored = (*names.COMPUTED, *(getattr(self.model, IGNORED_SPARE, None) or ()))
        kinds = {re.sub(r"\d+", "", key) for pieces in self.placed.values() for key in pieces.keys[0]}
        for key in keys:
            if any(re.search(pattern, key) for pattern in ignored) or names.is_mtp(key, self.model.config):
                continue
            if key.endswith(".bias") and key.removesuffix("bias") + "weight" in self.packed:
                if not self.shards[key].any():  # GPTQ's writers give every layer one
                    continue
            elif not self.packed and re.sub(r"\d+", "", key) not in kinds:
                continue
            raise ThinbitError(f"{self.folder}: its config leaves out the tensor {key}. {ADVICE}")


class _Placed(Mapping[str, Tensor]):
    """The stored tensors under the model's names, for comparing those that it ties. A packed one equals no other."""

    def __init__(self, source: Source) -> None:
        self.source = source

    def __getitem__(self, name: str) -> Tensor:
        key = self.source.placed[name].keys[0][0]
        is_packed = key in self.source.packed
        return torch.tensor([list(key.encode())], device="cpu") if is_packed else self.source.shards[key]

    def __contains__(self, name: object) -> bool:
        return name in self.source.placed

    def __iter__(self) -> Iterator[str]:
        return iter(self.source.placed)

    def __len__(self) -> int:
        return len(self.source.placed)


def key_of(site: Site) -> str:
    """Of its float weight in the `state_dict`."""
    module = site.name.rpartition(".")[0] if site.attribute != "weight" else site.name
    return f"{module}.{site.attribute}".lstrip(".")
