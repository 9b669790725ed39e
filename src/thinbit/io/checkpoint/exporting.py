"""A model in memory as a compressed-tensors checkpoint."""

import copy
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from thinbit.compat.modules import non_persistent_buffers, own_buffers, own_parameters
from thinbit.compat.transformers import from_config
from thinbit.errors import ThinbitError, some
from thinbit.files import write_json
from thinbit.formats.cutting import cut_rows
from thinbit.formats.encoded import Encoded
from thinbit.formats.schemes import BLOCK, Scheme
from thinbit.io.checkpoint.compressed_writer import CompressedWriter
from thinbit.io.checkpoint.writers import COMPRESSED
from thinbit.io.folder import PLAN
from thinbit.io.hub import huggingface
from thinbit.io.hub.source import key_of
from thinbit.io.shards import ShardWriter
from thinbit.nn.layers import Quantized
from thinbit.nn.plan import Plan
from thinbit.nn.reordered import Reordered
from thinbit.nn.sites import find_sites
from thinbit.nn.slices import Slice

Read = Callable[[], Encoded]


class Export:
    def __init__(self, model: Any, stored: Mapping[str, torch.dtype] = {}) -> None:
        """Refuses what cannot be written. `stored` has the dtypes to go back to, by the tensors' stored names."""
        if not huggingface.is_pretrained(model):
            raise ThinbitError(
                f"format: {COMPRESSED} holds models of transformers, not a {type(model).__name__}. Merge any adapter "
                "with merge_and_unload(), or leave the format out."
            )
        self.dtype = Counter(stored.values()).most_common(1)[0][0] if stored else model.dtype
        self.model, outline = model, outline_of(model, self.dtype)
        quantized = quantized_layers(model)
        self.floats = float_tensors(model)
        expected = outline.state_dict()
        self.weights, schemes = [], {}
        for site in find_sites(outline):
            if found := next((quantized.pop(name) for name in site.names if name in quantized), None):
                if any(f"{name}.weight" in self.floats for name in site.names):
                    raise ThinbitError(f"{site.label}: is tied in the config only. Set tie_word_embeddings = False.")
                schemes[site.name] = found[0]
                self.weights.append((site, found[1]))
                for key in (*map(key_of, site.weights), *(f"{name}.weight" for name in site.names)):
                    expected.pop(key, None)
        for name in sorted({*quantized, *(expected.keys() ^ self.floats.keys())}):
            raise ThinbitError(f"{name}: the model differs from its config here. Merge or unload any adapter first.")
        for name, tensor in self.floats.items():
            if type(tensor) is not Tensor or tensor.is_meta or tensor.shape != expected[name].shape:
                raise ThinbitError(f"{name}: is offloaded, sharded, or of another shape than the config says.")
        for target, source in getattr(outline, "all_tied_weights_keys", {}).items():
            if {target, source} <= self.floats.keys() and self.floats[target].is_set_to(self.floats[source]):
                del self.floats[target]
        self.writer = CompressedWriter(outline, schemes, stored)

    def write(self, folder: Path, unused: Mapping[str, Tensor]) -> dict[str, Any]:
        """Returns the manifest's fields. Raises OSError."""
        out = ShardWriter(folder)
        self.writer.add_floats(out, self.floats)
        for site, weights in self.weights:
            self.writer.add(out, site, [read() for read in weights])
        self.writer.add_unused(out, unused)
        out.finish()
        write_json(folder / PLAN, Plan.of(self.model).to_dict())
        details = huggingface.write_config(self.model, folder, self.writer.quantization_config(), self.dtype)
        return {"transformers": details, "aliases": {}, "layout": COMPRESSED, "served": self.writer.served}


def outline_of(model: Any, dtype: torch.dtype | None = None) -> Any:
    """The float model that its config builds, on the meta device."""
    return from_config(type(model), copy.deepcopy(model.config), dtype=dtype or model.dtype)


def quantized_layers(model: Any) -> dict[str, tuple[Scheme, list[Read]]]:
    """Fused ones are taken apart again."""
    found: dict[str, tuple[Scheme, list[Read]]] = {}
    if reordered := [name for name, module in model.named_modules() if isinstance(module, Reordered)]:
        raise ThinbitError(
            f"An export cannot hold the reordered columns (desc_act) of {some(reordered)}. Call "
            "thinbit.dequantize(model), and quantize it again."
        )
    fused = {module.gemm.layer for module in model.modules() if isinstance(module, Slice)}
    for site in find_sites(model):
        if site.quantized and site.owner not in fused:
            if next(site.quantized.parameters()).is_meta:
                raise ThinbitError(f"{site.label}: is offloaded. Save the model before offloading it.")
            weights: list[Read] = [each.quantized.encoded for each in site.weights if each.quantized]
            found[site.name] = (site.quantized.header.scheme, weights)
    for name, module in model.named_modules():
        if isinstance(module, Slice) and isinstance(layer := module.gemm.layer, Quantized):
            scheme = layer.header.scheme
            if scheme.weights.cover == "block" and module.start % BLOCK:
                scheme = replace(scheme, weights=replace(scheme.weights, cover=f"g{BLOCK}"))
            found[name] = (scheme, [partial(_rows, layer, module.start, module.start + module.out_features)])
    return found


def _rows(layer: Quantized, start: int, stop: int) -> Encoded:
    return cut_rows(layer.encoded(), start, stop)


def float_tensors(model: Any) -> dict[str, Tensor]:
    fused = {module.gemm.layer for module in model.modules() if isinstance(module, Slice)}
    tensors = {}
    for path, module in model.named_modules(remove_duplicate=False):
        own = {} if module in fused else {**own_parameters(module), **own_buffers(module)}
        left_out = {*non_persistent_buffers(module), *(module.part_names if isinstance(module, Quantized) else ())}
        if isinstance(module, Slice):
            quantized = isinstance(module.gemm.layer, Quantized)
            own = {"bias": module.bias, "weight": None if quantized else module.weight}
        for name, tensor in own.items():
            if tensor is not None and name not in left_out:
                tensors[f"{path}.{name}".lstrip(".")] = tensor.detach()
    return tensors
