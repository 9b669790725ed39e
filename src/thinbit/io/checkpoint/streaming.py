"""Quantizing a checkpoint into another without ever holding the model: one weight is read, quantized and written."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from thinbit.files import write_json
from thinbit.formats.encoded import Encoded
from thinbit.formats.encoding import encode_weight
from thinbit.formats.schemes import Spec
from thinbit.formats.stacked import Stacked, moved
from thinbit.io import folder as folders
from thinbit.io.checkpoint import writers
from thinbit.io.checkpoint.api import finish, replacing
from thinbit.io.checkpoint.compressed_writer import CompressedWriter
from thinbit.io.hub import huggingface
from thinbit.io.hub.origin import Origin
from thinbit.io.hub.source import Source, key_of
from thinbit.io.shards import ShardWriter
from thinbit.kernels.gemm import registry
from thinbit.nn.plan import Layer, Plan
from thinbit.nn.quantize import Choice, choose, match, outcome
from thinbit.nn.sites import Site, check_values, find_sites, model_bytes
from thinbit.progress import bar
from thinbit.quantization.api import UNCALIBRATED


@dataclass(frozen=True)
class Streamed:
    plan: Plan
    float_bytes: int
    bytes: int
    notes: tuple[str, ...]


def quantize(
    name: str,
    source: Source,
    out: Path,
    scheme: str | Plan,
    skip: Iterable[str],
    format: str,
    device: torch.device,
    *,
    stored_dtypes: bool,
    floats: Mapping[str, str] = {},
    embeddings: bool = False,
) -> Streamed:
    """`name` is what the user calls the source. The result is what `thinbit.quantize` and `save` would give.

    `stored_dtypes` says that the model has the source's dtype, which the user did not choose. `floats` has the layers
    that an export leaves alone, with the reasons.
    """
    origin = Origin(name)
    model, sites = source.model, find_sites(source.model, skip, embeddings=embeddings)
    for site in sites:
        site.reason = site.reason or floats.get(site.name)
    if format == writers.COMPRESSED and _has_untied_head(model):
        model.config.tie_word_embeddings = False  # servers go by the config, not by the files
    wanted = match(scheme, sites)
    choices = choose(wanted, values=False)[0]
    rows = {site: _row(site, choice, device) for site, choice in choices.items()}
    writer: writers.Writer = writers.OwnWriter({s: (c[0], _chosen(s, c, device)) for s, c in choices.items()})
    joined, layout = set[str](), {}
    if format == writers.COMPRESSED:
        writer = CompressedWriter(model, {site.name: chosen for site, (chosen, _) in choices.items()})
        joined, layout = {site.name for site in writer.servable.siblings}, {"layout": format, "served": writer.served}
    layers = tuple(rows.get(site) or outcome(site, wanted.get(site)) for site in sites)
    uncalibrated = [UNCALIBRATED] if choices and isinstance(scheme, Plan) and scheme.calibrated else []

    done = {id(source.state[key_of(each)]) for site in choices for each in site.weights}
    tied = getattr(model, "all_tied_weights_keys", {})
    as_stored, unused = stored_dtypes and format == writers.COMPRESSED, origin.unused_tensors(model)
    with replacing(out) as new, bar("Quantizing", sum(site.size for site in choices)) as advance:
        shards = ShardWriter(new)
        for key in sorted(source.state, key=tied.__contains__):
            if id(source.state[key]) not in done:
                done.add(id(source.state[key]))
                writer.add_floats(shards, {key: source.floats(key, as_stored=as_stored)})
        for site, (chosen, _) in choices.items():
            encode = partial(
                _encode, source, site.label, spec=chosen.weights, device=device, sharing=site.name in joined
            )
            writer.add(shards, site, list(map(encode, site.weights)))
            advance(site.size)
        writer.add_unused(shards, unused)
        shards.finish()
        fields = origin.carry_files(new) | {"unused": list(unused), "stored_dtype": stored_dtypes}
        plan = Plan(layers, notes=(*uncalibrated, *writer.notes))
        write_json(new / folders.PLAN, plan.to_dict())
        details = huggingface.write_config(model, new, writer.quantization_config())
        fields |= {"transformers": details, "aliases": {}}
        finish(new, plan, fields | layout)
    before = model_bytes(model)
    after = before + sum((row.bytes or 0) - site.nbytes for site, row in rows.items())
    lacks_tokenizer = model.main_input_name == "input_ids" and not huggingface.has_tokenizer(out)
    notes = [f"{out} has no tokenizer, since none was found in '{name}'."] if lacks_tokenizer else []
    return Streamed(plan, before, after, (*origin.notes, *notes))


def _has_untied_head(model: Any) -> bool:
    """Models for speech and images may have no embedding table to ask for."""
    weight = getattr(model.get_output_embeddings(), "weight", None)
    return weight is not None and sum(each is weight for _, each in model.named_parameters(remove_duplicate=False)) == 1


def _encode(source: Source, label: str, site: Site, spec: Spec, device: torch.device, sharing: bool) -> Encoded:
    def quantized(matrix: torch.Tensor) -> Encoded:
        matrix = matrix.to(device, matrix.dtype if spec.format.element else site.weight.dtype)
        check_values(label, matrix)
        return moved(encode_weight(matrix, spec, search=True, shareable=sharing), torch.device("cpu"))

    matrices = map(quantized, source.matrices(site))
    return Stacked.of(site.shape[0], matrices) if len(site.shape) == 3 else next(matrices)


def _chosen(site: Site, choice: Choice, device: torch.device) -> registry.Route:
    """Empty if the route is only this device's default, so that another device gets its own."""
    return () if _row(site, choice, device).kernels == _row(site, (choice[0], ()), device).kernels else choice[1]


def _row(site: Site, choice: Choice, device: torch.device) -> Layer:
    """What the layer will run once it is loaded on `device`."""
    scheme, preferred = choice
    problems = site.problems(scheme, device)
    routes = [registry.choose_route(problem, preferred) for problem in problems]
    pairs = list(zip(problems, routes, strict=True))
    reason = next(filter(None, (registry.why_slow(*pair) for pair in pairs)), None)
    if preferred and preferred != routes[0]:
        reason = reason or f"the plan's kernels ({registry.describe(preferred)}) cannot run it here"
    nbytes = sum(registry.bytes_in_memory(problem, registry.layout_of(route).name) for problem, route in pairs)
    return replace(outcome(site, None), scheme=str(scheme), kernels=routes[0], bytes=nbytes, reason=reason)
