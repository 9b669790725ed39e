"""A model in memory, and its tokenizer, as one GGUF file."""

from collections import Counter, defaultdict
from contextlib import closing
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
from gguf import (
    GGML_QUANT_VERSION,
    MODEL_TENSOR,
    GGMLQuantizationType,
    GGUFValueType,
    GGUFWriter,
    Keys,
    LlamaFileType,
    quant_shape_to_byte_shape,
)
from torch import Tensor

from thinbit.errors import ThinbitError, explained, some
from thinbit.io.checkpoint.exporting import float_tensors, quantized_layers
from thinbit.io.gguf import blocks
from thinbit.io.gguf.architectures import Description, Metadata
from thinbit.io.gguf.tensors import Entry, QuantizedWeight, Source, entries_of, name_of
from thinbit.io.gguf.vocabulary import Vocabulary
from thinbit.nn.sites import find_sites
from thinbit.progress import bar

FILE = "model.gguf"
FILE_TYPES = {"F32": LlamaFileType.ALL_F32, "MXFP4": LlamaFileType.MOSTLY_MXFP4_MOE}
"""The others are named after their block type."""
SAMPLING = {
    "temperature": (Keys.General.SAMPLING_TEMP, float),
    "top_k": (Keys.General.SAMPLING_TOP_K, np.int32),
    "top_p": (Keys.General.SAMPLING_TOP_P, float),
    "min_p": (Keys.General.SAMPLING_MIN_P, float),
    "repetition_penalty": (Keys.General.SAMPLING_PENALTY_REPEAT, float),
}
VALUE_TYPES = {int: GGUFValueType.UINT32, np.int32: GGUFValueType.INT32}


def check_model(model: Any, tokenizer: Any) -> None:
    """Refuses a family, config or tokenizer that GGUF cannot hold. It reads no weights."""
    _vocabulary(model, tokenizer, Description(model))


class GgufExport:
    def __init__(self, model: Any, tokenizer: Any) -> None:
        """Refuses what cannot be written. Without a `tokenizer`, it takes the one that the model came with."""
        description = Description(model)
        vocabulary = _vocabulary(model, tokenizer, description)
        self.architecture = description.architecture.name
        self.notes = [*description.notes, *vocabulary.notes]
        self.sources = self._match(description, _sources(model))
        self._check_schemes()
        if (factors := description.rope_factors) is not None:
            self.sources[Entry(name_of(MODEL_TENSOR.ROPE_FREQS), factors)] = factors
        self.types = {entry: entry.type_of(source) for entry, source in self.sources.items()}
        self.metadata = self._general(model) | description.metadata | vocabulary.metadata

    def write(self, folder: Path) -> None:
        """Writes `FILE` there, one tensor at a time. Raises OSError."""
        with closing(GGUFWriter(folder / FILE, self.architecture)) as out:
            for key, value in self.metadata.items():
                kind = VALUE_TYPES.get(type(value)) or GGUFValueType.get_type(value)
                out.add_key_value(key.replace("{arch}", self.architecture), value, kind)
            for entry, block_type in self.types.items():
                shape = quant_shape_to_byte_shape(entry.shape, block_type)
                out.add_tensor_info(entry.name, shape, np.dtype(np.uint8), prod(shape), block_type)
            out.write_header_to_file()
            out.write_kv_data_to_file()
            out.write_ti_data_to_file()
            with bar("Writing", len(self.sources)) as advance:
                for entry, source in self.sources.items():
                    out.write_tensor_data(entry.to_bytes(source, self.types[entry]).numpy())
                    advance()

    def _match(self, description: Description, sources: dict[str, Source]) -> dict[Entry, Source]:
        """Finds each entry's weight, under the name that it has in a float model of the same config."""
        outline = description.outline
        expected = outline.state_dict()
        for key in sorted(expected.keys() ^ sources.keys()):
            raise ThinbitError(f"{key}: the model differs from its config here. Merge or unload any adapter first.")
        keys = {id(parameter): key for key, parameter in outline.named_parameters()}
        embedding, *inner, head = entries_of(description)
        # The config may tie these two where the model no longer does, so they go by their modules.
        paths = {module: path for path, module in outline.named_modules()}
        named = {embedding: f"{paths[description.decoder.embedding]}.weight"}
        named |= {entry: keys[id(entry.parameter)] for entry in inner}
        named[head] = f"{paths[description.decoder.head]}.weight"
        for entry, key in named.items():
            tensor, shape = sources[key], entry.parameter.shape
            if isinstance(tensor, Tensor) and (type(tensor) is not Tensor or tensor.is_meta or tensor.shape != shape):
                raise ThinbitError(f"{key}: is offloaded, sharded, or of another shape than the config says.")
        if left := sorted({".".join(key.split(".")[:2]) for key in sources.keys() - named.values()}):
            self.notes.append(f"The file holds only the language model. Left out: {some(left)}.")
        matched = {entry: sources[key] for entry, key in named.items()}
        if _is_same(matched[embedding], matched[head]):
            del matched[head]
        return matched

    def _check_schemes(self) -> None:
        quantized = {source: entry for entry, source in self.sources.items() if isinstance(source, QuantizedWeight)}
        faults = defaultdict[str, dict[str, None]](dict)
        for weight, entry in quantized.items():
            fault = blocks.obstacle(weight.scheme.weights, entry.shape[-1])
            if not fault and not all(map(blocks.scales_fit, weight.matrices())):
                fault = "its scales are float16, and these are too large or too small for that"
            if fault:
                faults[f"{weight.scheme}: {fault}"][weight.layer] = None
        if faults:
            listing = "; ".join(f"{some(list(layers))} ({fault})" for fault, layers in faults.items())
            raise ThinbitError(f"GGUF cannot hold {listing}. Give those layers another scheme, or skip them.")
        schemes = sorted({weight.scheme for weight in quantized}, key=str)
        if dynamic := [str(scheme) for scheme in schemes if scheme.dynamic]:
            self.notes.append(
                f"Only the weights of {some(dynamic)} are written. llama.cpp quantizes activations itself."
            )
        if coarse := [str(s) for s in schemes if s.weights.group != blocks.BLOCK or s.weights.sparse]:
            self.notes.append(
                f"GGUF is dense and has a scale for every 32 weights, so {some(coarse)} is no smaller than with g32, "
                "which is more accurate."
            )

    def _general(self, model: Any) -> Metadata:
        sizes = Counter[GGMLQuantizationType]()
        for entry, kind in self.types.items():
            sizes[kind] += prod(entry.shape)
        usual = sizes.most_common(1)[0][0].name
        metadata: Metadata = {
            Keys.General.NAME: Path(model.name_or_path).name or type(model).__name__,
            Keys.General.FILE_TYPE: int(FILE_TYPES[usual] if usual in FILE_TYPES else LlamaFileType[f"MOSTLY_{usual}"]),
            Keys.General.QUANTIZED_BY: "thinbit",
            Keys.General.QUANTIZATION_VERSION: GGML_QUANT_VERSION,
        }
        for field, (key, convert) in SAMPLING.items():
            if (value := getattr(model.generation_config, field, None)) is not None:
                metadata[key] = convert(value)
        return metadata


def _vocabulary(model: Any, tokenizer: Any, description: Description) -> Vocabulary:
    if tokenizer is None:
        from transformers import AutoTokenizer

        if not model.name_or_path:
            raise ThinbitError("tokenizer: a GGUF file holds its own, and the model came with none. Pass tokenizer=.")
        with explained(f"tokenizer: none could be read from '{model.name_or_path}'", "Pass tokenizer=."):
            tokenizer = AutoTokenizer.from_pretrained(model.name_or_path, trust_remote_code=False)
    stops = model.generation_config.eos_token_id
    stop_ids = [stops] if isinstance(stops, int) else list(stops or ())
    return Vocabulary(tokenizer, description.decoder.head.out_features, stop_ids)


def _sources(model: Any) -> dict[str, Source]:
    """By the keys of the float model's `state_dict`."""
    quantized = quantized_layers(model)
    sources: dict[str, Source] = dict(float_tensors(model))
    sites = {site.name: site for site in find_sites(model)}
    for layer, (scheme, reads) in quantized.items():
        site = sites.get(layer)  # None for a part of a fused layer
        attributes = [each.attribute for each in site.weights] if site else ["weight"]
        for attribute, read in zip(attributes, reads, strict=True):
            weight = QuantizedWeight(layer, scheme, read)
            sources |= {f"{name}.{attribute}": weight for name in (site.names if site else [layer])}
    return sources


def _is_same(first: Source, second: Source) -> bool:
    if isinstance(first, Tensor) and isinstance(second, Tensor):
        return first.device == second.device and first.is_set_to(second)
    return first is second
