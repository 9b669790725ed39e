"""Walking a model: each weight, the layers that use it, and why it cannot be quantized if it cannot."""

import enum
import fnmatch
import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from thinbit.compat.compiler import uncompiled
from thinbit.compat.modules import own_parameters
from thinbit.compat.transformers import is_expert_parallel
from thinbit.errors import ThinbitError, suggestion
from thinbit.formats.encoding import FLOAT_DTYPES, unfit
from thinbit.formats.schemes import Scheme
from thinbit.kernels.gemm.kernel import Problem
from thinbit.nn.experts import QuantStack, is_experts, layout_of, stacks_of
from thinbit.nn.layers import Quantized
from thinbit.nn.patch import has_instance_forward, is_converted, stock_class
from thinbit.nn.pointwise import is_pointwise, kernel_size_of
from thinbit.nn.slices import Slice

OVERRIDABLE = {"reset_parameters", "extra_repr"}


class Reason(enum.StrEnum):
    """The reasons for staying in float that other code acts on. The rest are only shown."""

    LONE_TABLE = "a lookup table that no linear layer shares"
    POINTWISE = "a pointwise convolution, which only diffusion.optimize or a plan quantizes"
    ADAPTER = "part of a LoRA adapter"
    IN_TRAINING = "converted for training, which thinbit.train.convert(model, 'bf16') undoes"


ON_REQUEST = (Reason.LONE_TABLE, Reason.POINTWISE)
"""Such a weight is quantized where a plan or a checkpoint has it so."""


@dataclass(eq=False)
class Site:
    """One weight. Tied layers, and one layer under several names, make one site, and so do a layer's experts."""

    names: list[str]
    """The first is the owner's: a linear layer's, if there is one."""
    modules: list[nn.Module]
    shape: tuple[int, ...]
    """(out_features, in_features) for a linear layer or a pointwise convolution."""
    reason: str | None = None
    """Why it stays as it is."""
    in_encoder_layer: bool = False
    """nn.TransformerEncoderLayer has a fused path that reads its layers' weights and never calls them."""
    attribute: str = "weight"
    stacks: list["Site"] = field(default_factory=list)
    """For experts, their weights, each as (experts, out_features, in_features)."""
    adapters: list[nn.Module] = field(default_factory=list)
    """peft's wrappers around its layers."""
    transposed: bool = field(init=False)
    kernel_size: tuple[int, ...] = field(init=False)
    """Empty unless it is a pointwise convolution. It follows `shape` in its float weight and in a plan."""

    def __post_init__(self) -> None:
        self.transposed = layout_of(self.owner).transposed if is_experts(self.owner) else _is_conv1d(self.owner)
        self.kernel_size = kernel_size_of(self.owner)

    @property
    def name(self) -> str:
        return self.names[0]

    @property
    def label(self) -> str:
        return self.name or "(model)"

    @property
    def owner(self) -> nn.Module:
        return self.modules[0]

    @property
    def quantized(self) -> Quantized | None:
        return self.owner if isinstance(self.owner, Quantized) else stacks_of(self.owner).get(self.attribute)

    @property
    def is_table(self) -> bool:
        """An embedding that no linear layer shares. It is only looked up in."""
        return isinstance(self.owner, nn.Embedding)

    @property
    def weights(self) -> list["Site"]:
        """Its stacks, or else itself."""
        return self.stacks or [self]

    @property
    def size(self) -> int:
        return sum(math.prod(each.shape) for each in self.weights)

    @property
    def weight(self) -> Tensor:
        """[out_features, in_features], whichever way the layer stores it."""
        if self.quantized:
            weight = self.quantized.weight.detach()
            return weight.flatten(1) if self.kernel_size else weight
        return self.as_matrix(getattr(self.owner, self.attribute).detach())

    def as_matrix(self, stored: Tensor) -> Tensor:
        """From the float layer's shape to that of `weight`."""
        if self.kernel_size:
            return stored.flatten(1)
        return stored.mT if self.transposed else stored

    def as_stored(self, matrix: Tensor) -> Tensor:
        """The inverse of `as_matrix`."""
        if self.kernel_size:
            return matrix.reshape(*self.shape, *self.kernel_size)
        return matrix.mT if self.transposed else matrix

    @property
    def nbytes(self) -> int:
        if self.stacks:
            return sum(each.quantized.nbytes if each.quantized else each.weight.nbytes for each in self.stacks)
        return self.quantized.nbytes if self.quantized else sum(weight.nbytes for weight in _weights(self.owner))

    def problems(self, scheme: Scheme, device: torch.device) -> list[Problem]:
        """The GEMM of each of its `weights`."""
        shapes, dtype = [each.shape for each in self.weights], self.weight.dtype
        return [Problem(scheme, (shape[-2], shape[-1]), dtype, device, *shape[:-2]) for shape in shapes]

    def check_values(self) -> None:
        for each in self.weights:
            check_values(self.label, each.weight)


def check_values(label: str, weight: Tensor) -> None:
    if fault := unfit(weight):
        raise ThinbitError(f"{label}: the weight {fault}. Repair the checkpoint, or pass skip=[...].")


def find_sites(model: nn.Module, skip: Iterable[str] | str = (), *, embeddings: bool = False) -> list[Site]:
    """A site for every module that has a matrix of its own, so that none is passed over in silence.

    With `embeddings`, tables that no linear layer shares may be quantized too.
    """
    check_model(model)
    named = dict(model.named_modules(remove_duplicate=False))
    skipped = _match(skip, named)
    users: dict[int, list[str]] = defaultdict(list)
    for name, module in named.items():
        if is_experts(module):
            users[id(module)].append(name)
        elif isinstance(module, QuantStack):
            continue
        elif isinstance(module, Quantized):
            users[module.weight_id].append(name)
        elif weights := _weights(module):
            users[id(weights[0])].append(name)
        elif is_linear(module):  # its weight is computed, or does not exist yet
            users[id(module)].append(name)
    held_by = defaultdict(set)
    for name, module in named.items():
        for key, parameter in own_parameters(module).items():
            held_by[id(parameter)].add(f"{name}.{key}".lstrip("."))

    sites = []
    for names in users.values():
        names.sort(key=lambda name: not is_linear(named[name]))
        modules = list({id(named[name]): named[name] for name in names}.values())
        parents = [named[name.rpartition(".")[0]] for name in names if name]
        site = _experts_site(names, modules[0]) if is_experts(modules[0]) else _matrix_site(names, modules)
        site.adapters = [parent for parent in parents if hasattr(parent, "adapter_layer_names")]
        site.in_encoder_layer = any(isinstance(parent, nn.TransformerEncoderLayer) for parent in parents)
        if hit := next((name for name in names if name in skipped), None):
            site.reason = "skipped" if hit == site.name else f"tied to {hit}, which is skipped"
        elif "float_weight" in vars(site.owner):  # a FrozenLinear
            site.reason = Reason.IN_TRAINING
        elif site.quantized is None:
            reason = _obstacle(site, named, parents, held_by)
            site.reason = None if embeddings and reason == Reason.LONE_TABLE else reason
        sites.append(site)
    return sites


def _matrix_site(names: list[str], modules: list[nn.Module]) -> Site:
    owner = modules[0]
    shape = owner.header.shape if isinstance(owner, Quantized) else tuple(next((w.shape for w in _weights(owner)), ()))
    shape = shape[:2] if is_pointwise(owner) else shape
    return Site(names, modules, shape[::-1] if _is_conv1d(owner) else shape)


def _experts_site(names: list[str], module: nn.Module) -> Site:
    stacks, layout = [], layout_of(module)
    for child, attribute in zip(layout.children, layout.weights, strict=True):
        stack = Site([f"{name}.{child}".strip(".") for name in names], [module], (), attribute=attribute)
        stack.shape = tuple(stack.weight.shape)
        stacks.append(stack)
    first = stacks[0].attribute
    return Site(names, [module], tuple(getattr(module, first).shape), attribute=first, stacks=stacks)


def listed(skip: Iterable[str] | str) -> Iterable[str] | str:
    """An iterator could be read only once."""
    return list(skip) if isinstance(skip, Iterable) and not isinstance(skip, str) else skip


def skipped_modules(model: nn.Module, skip: Iterable[str] | str) -> list[nn.Module]:
    named = dict(model.named_modules(remove_duplicate=False))
    return [named[name] for name in _match(skip, named)]


def check_model(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise ThinbitError(f"model: expected a torch.nn.Module, got {type(model).__name__}.")


def unwrap(model: nn.Module) -> nn.Module:
    """The model inside a `torch.compile` wrapper, whose layer names are the ones that the user knows."""
    check_model(model)
    return uncompiled(model)


def inside_wrappers(model: Any) -> Any:
    """torch.compile's and peft's, in either order. PixArt's LoRAs come as a PeftModel."""
    if not isinstance(model, nn.Module):
        return model
    model = unwrap(model)
    return inside_wrappers(model.get_base_model()) if hasattr(type(model), "get_base_model") else model


def model_bytes(model: nn.Module) -> int:
    """Parameters and buffers, with tied ones counted once."""
    tensors = [each for each in (*model.parameters(), *model.buffers()) if not nn.parameter.is_lazy(each)]
    return sum(each.nbytes for each in tensors if each.layout == torch.strided)


def is_linear(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear) or _is_conv1d(module)


def is_scaled_embedding(module: nn.Module) -> bool:
    """T5Gemma2's has the same name, but also replaces one token's row with a parameter of its own."""
    named_so = _name_in_transformers(module).endswith("ScaledWordEmbedding")
    return named_so and hasattr(module, "embed_scale") and own_parameters(module).keys() <= {"weight"}


def _is_conv1d(module: nn.Module) -> bool:
    return is_conv1d(type(module))


def is_conv1d(kind: type) -> bool:
    """GPT-2's linear layer."""
    return kind.__name__ == "Conv1D" and kind.__module__.startswith("transformers.")


def _name_in_transformers(module: nn.Module) -> str:
    """Its classes are known by name, since importing it takes seconds."""
    return type(module).__name__ if type(module).__module__.startswith("transformers.") else ""


def _weights(module: nn.Module) -> list[nn.Parameter]:
    """Its own matrices, the one called `weight` first."""
    own = sorted(own_parameters(module).items(), key=lambda item: item[0] != "weight")
    return [p for _, p in own if p is not None and not nn.parameter.is_lazy(p) and p.dim() >= 2]


def _obstacle(
    site: Site, named: dict[str, nn.Module], parents: list[nn.Module], held_by: dict[int, set[str]]
) -> str | None:
    """`held_by` has every name of each parameter."""
    if _in_adapter(site.name, named):
        return Reason.ADAPTER
    if fault := _experts_obstacle(site) if site.stacks else _layer_obstacle(site, named, parents):
        return fault
    for attribute in (each.attribute for each in site.weights):
        weight = site.owner.get_parameter(attribute)
        if others := held_by[id(weight)] - {f"{name}.{attribute}".lstrip(".") for name in site.names}:
            return f"tied to {min(others)}"
        if type(weight.data) is not Tensor:
            return f"its weight is a {type(weight.data).__name__}"
        if weight.dtype not in FLOAT_DTYPES:
            return f"its weight has dtype {weight.dtype}"
        if not weight.numel():
            return "its weight is empty"
    if any(map(is_converted, site.modules)):
        return Reason.IN_TRAINING
    if site.kernel_size:
        return Reason.POINTWISE
    return Reason.LONE_TABLE if site.is_table else None


def _in_adapter(name: str, named: dict[str, nn.Module]) -> bool:
    parent, _, child = name.rpartition(".")
    return bool(name) and (child in getattr(named[parent], "adapter_layer_names", ()) or _in_adapter(parent, named))


def _experts_obstacle(site: Site) -> str | None:
    owner = site.owner
    if has_instance_forward(owner):
        return "its forward has been replaced"
    if any(hasattr(owner, name) for name in layout_of(owner).children):
        return f"{type(owner).__name__} has behaviour of its own"
    return "its experts are sharded" if is_expert_parallel(owner) else None


def _layer_obstacle(site: Site, named: dict[str, nn.Module], parents: list[nn.Module]) -> str | None:
    owner = site.owner
    if not (is_linear(owner) or site.kernel_size or isinstance(owner, nn.Embedding)):
        return f"{type(owner).__name__} is not a linear layer"
    if any(isinstance(parent, nn.MultiheadAttention) for parent in parents):
        return "MultiheadAttention reads this weight and never calls the layer"
    for name in site.names:
        if fault := _unconvertible(named[name], transposed=site.transposed):
            return fault if named[name] is owner else f"tied to {name}: {fault}"
    return None


def _unconvertible(module: nn.Module, *, transposed: bool) -> str | None:
    """Conversion replaces a module's class, so it must do nothing that its torch base class does not."""
    kind = stock_class(module)
    if _is_conv1d(module) != transposed:
        return "the weight is used both ways round"
    if has_instance_forward(module):
        return "its forward has been replaced"
    if (weight := own_parameters(module).get("weight")) is None:
        return "its weight is computed on each call"
    if nn.parameter.is_lazy(weight):
        return "its weight has not been initialized"
    if _name_in_transformers(module) in ("Conv1D", "FalconLinear") or is_pointwise(module):
        return None
    base = nn.Linear if isinstance(module, nn.Linear) else nn.Embedding
    if not isinstance(module, base):
        return f"{kind.__name__} is not a linear layer"
    added = {name for parent in kind.__mro__ if parent not in base.__mro__ for name in vars(parent)}
    known = OVERRIDABLE | {"forward"} if is_scaled_embedding(module) else OVERRIDABLE
    if any(not name.startswith("__") or name == "__call__" for name in added - known):
        return f"{kind.__name__} has behaviour of its own"
    return "max_norm rewrites the weight" if isinstance(module, nn.Embedding) and module.max_norm is not None else None


def _match(skip: Iterable[str] | str, named: dict[str, nn.Module]) -> set[str]:
    """The modules that `skip` names, and everything inside them."""
    patterns = [skip] if isinstance(skip, str) or not isinstance(skip, Iterable) else list(skip)
    roots: set[str] = set()
    for pattern in patterns:
        if not isinstance(pattern, str):
            raise ThinbitError(f"skip: expected layer names or globs, got {type(pattern).__name__}.")
        found = [name for name in named if name == pattern or fnmatch.fnmatchcase(name, pattern)]
        if not found:
            is_suffix = any(name.endswith(f".{pattern}") for name in named)
            hint = f" Did you mean '*.{pattern}'?" if is_suffix else suggestion(pattern, named)
            raise ThinbitError(f"skip: '{pattern}' matches no layer.{hint} Give a whole dotted name or a glob.")
        roots.update(found)
        for name in found:
            if isinstance(named[name], QuantStack) and not is_experts(named[name]):
                roots.add(name.rpartition(".")[0])
            if isinstance(module := named[name], Slice):  # its weight is part of the fused layer beside it
                roots.add(f"{name.rpartition('.')[0]}.{module.gemm.name}".lstrip("."))

    def inside(name: str) -> bool:
        return name in roots or (bool(name) and inside(name.rpartition(".")[0]))

    return set(filter(inside, named))
