"""A calibration on disk, for a later run on the same weights and data."""

import contextlib
import hashlib
import json
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import torch
from safetensors.torch import load, save
from torch import Tensor, nn

from thinbit.compat.tensors import tree_leaves
from thinbit.formats.schemes import Scheme, parse
from thinbit.formats.stacked import on_meta, weight_of
from thinbit.measure import cache
from thinbit.measure.batches import Batch
from thinbit.nn.sites import Site
from thinbit.quantization.calibrate import Calibration, Skipped
from thinbit.quantization.scaling import Scaling
from thinbit.quantization.scaling_sites import ScalingGroup

MAX_BYTES = 2 << 30
"""Of all files together. The oldest go first, and a larger calibration is not kept."""
FACTS = "facts"
SOURCES = ("formats/*.py", "quantization/*.py", "kernels/quantize/*.py", "kernels/quantize/*.c")


class Kept:
    """The file of one calibration. Its name is a digest of everything that decides the result."""

    def __init__(
        self, model: nn.Module, wanted: Mapping[Site, Sequence[Scheme]], batches: Sequence[Batch], settings: object
    ) -> None:
        self.model, self.sites = model, {site.name: site for site in wanted}
        specs = {(each, scheme.weights) for site in wanted for each in site.weights for scheme in wanted[site]}
        parts = (on_meta(spec, site.shape, site.weight.dtype).parts.values() for site, spec in specs)
        self.path: Path | None = None
        if sum(part.nbytes for each in parts for part in each) <= MAX_BYTES:
            schemes = {site.name: sorted({*map(str, own)}) for site, own in wanted.items()}
            inputs = tree_leaves([(batch.args, batch.kwargs) for batch in batches])
            config = getattr(model, "config", model)
            code = (torch.__version__, cache.source_digest(*SOURCES))
            values = [schemes, settings, config, code, *inputs, *model.state_dict().values()]
            self.path = cache.folder() / cache.CALIBRATIONS.replace("*", _digest(values))

    def read(self, sites: Iterable[Site]) -> Calibration | None:
        """None if there is no whole file. `sites` are all of the model's."""
        if self.path is None or (content := cache.read_checked(self.path)) is None:
            return None
        tensors = load(content)
        facts, by_name = json.loads(tensors[FACTS].numpy().tobytes()), {site.name: site for site in sites}
        result = Calibration(skipped=Skipped.NO_INPUT, notes=facts["notes"], reused=True)
        result.tokens = {by_name[name]: count for name, count in facts["tokens"].items()}
        result.rare_experts = {by_name[name]: count for name, count in facts["rare_experts"].items()}
        weights = {each.name: each for site in by_name.values() for each in site.weights}
        for index, (producer, producer_site, consumers) in enumerate(facts["scalings"]):
            module, channels = self.model.get_submodule(producer), tensors[f"channels.{index}"]
            group = ScalingGroup(module, by_name.get(producer_site), [by_name[name] for name in consumers], channels)
            result.folds.add(Scaling(group, tensors[f"scales.{index}"]))
        for index, (name, spec, parts) in enumerate(facts["weights"]):
            site, stored = weights[name], {part: tensors[f"{part}.w{index}"] for part in parts}
            result.store.put(site, weight_of(parse(spec).weights, site.shape, stored), site.weight.device)
        return result

    def write(self, result: Calibration) -> None:
        if self.path is None or result.cut_short:
            return
        names = {module: name for name, module in self.model.named_modules()}
        tensors: dict[str, Tensor] = {}
        scalings, weights = [], []
        for index, scaling in enumerate(result.folds.needed_by(self.sites.values())):
            group = scaling.group
            producer_site = group.producer_site.name if group.producer_site else None
            scalings.append((names[group.producer], producer_site, [site.name for site in group.consumers]))
            tensors |= {f"channels.{index}": group.channels.clone(), f"scales.{index}": scaling.scales}
        for index, (site, weight) in enumerate(result.store):
            weights.append((site.name, str(weight.spec), list(weight.parts)))
            tensors |= {f"{part}.w{index}": values for part, values in weight.parts.items()}
        tokens = {site.name: count for site, count in result.tokens.items()}
        rare = {site.name: count for site, count in result.rare_experts.items()}
        facts = json.dumps(
            {"notes": result.notes, "tokens": tokens, "rare_experts": rare, "scalings": scalings, "weights": weights}
        )
        tensors[FACTS] = torch.frombuffer(bytearray(facts.encode()), dtype=torch.uint8)
        content = save({name: tensor.cpu().contiguous() for name, tensor in tensors.items()})
        with contextlib.suppress(OSError):
            room = MAX_BYTES - len(content)
            for old in sorted(self.path.parent.glob(cache.CALIBRATIONS), key=lambda path: -path.stat().st_mtime):
                if (room := room - old.stat().st_size) < 0:
                    old.unlink()
        cache.write_checked(self.path, content)


def _digest(values: Iterable[object]) -> str:
    digest = hashlib.sha256()
    for value in values:
        if isinstance(value, Tensor):
            digest.update(repr((value.shape, value.dtype, value.device.type)).encode())
            digest.update(value.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
        else:
            digest.update(repr(value).encode())
    return digest.hexdigest()[:32]
