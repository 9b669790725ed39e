"""Readers of the modules that most families lay out alike. They raise `UnsupportedError` for one that differs."""

from typing import Any

from torch import nn

from thinbit.compat.modules import own_children, own_parameters
from thinbit.compat.transformers import has_default_gate, has_output_norm
from thinbit.kernels.elementwise.activation import Activation
from thinbit.models.decoder import Attention, DenseFFN, Experts, Layers, RMSNorm, UnsupportedError
from thinbit.models.lora import read_lora
from thinbit.nn.experts import QuantExperts
from thinbit.nn.slices import Slice

ACTIVATIONS = {"SiLU": Activation(), "SiLUActivation": Activation(), "GELUTanh": Activation("geglu")}
"""By the name of the module's class."""
UNREADABLE = "its modules are not those that its config describes"


def read_norm(norm: Any, offset: float = 0.0) -> RMSNorm:
    epsilon = norm.variance_epsilon if "variance_epsilon" in vars(norm) else norm.eps
    return RMSNorm(weight=norm.weight, epsilon=epsilon, offset=offset)


def read_linear(layer: Any) -> nn.Linear:
    if isinstance(layer, nn.Linear):
        return layer
    if not hasattr(layer, "lora_A"):
        raise UnsupportedError(UNREADABLE)
    return read_lora(layer)


def read_siblings(parent: nn.Module, *names: str) -> Layers:
    """Those of the layers that exist, or the one that `fuse` made of exactly these."""
    children = own_children(parent)
    layers: list[Any] = [children[name] for name in names if children.get(name) is not None]
    if not layers:
        raise UnsupportedError(UNREADABLE)
    if not all(isinstance(layer, Slice) for layer in layers):
        return tuple(read_linear(layer) for layer in layers)
    shared = layers[0].gemm
    if not all(layer.gemm is shared and layer.index == index for index, layer in enumerate(layers)):
        raise UnsupportedError(UNREADABLE)
    return (shared.layer,)


def read_activation(module: nn.Module) -> Activation:
    name = type(module).__name__
    if name not in ACTIVATIONS:
        raise UnsupportedError(f"its activation is {name}, not SiLU or GELU in its tanh form")
    return ACTIVATIONS[name]


def read_attention(attention: Any, *, norm_offset: float = 0.0, **fields: Any) -> Attention:
    """`fields` are those of `Attention` that the family sets itself."""
    children = own_children(attention)
    out, size = read_linear(children["o_proj"]), attention.head_dim
    heads = out.in_features // size
    usual = {
        "qkv": read_siblings(attention, "qkv_proj", "q_proj", "k_proj", "v_proj"),
        "out": out,
        "heads": heads,
        "kv_heads": heads // attention.num_key_value_groups,
        "head_size": size,
        "scale": attention.scaling,
        "rotary_size": size,
        "qk_norms": tuple(read_norm(children[name], norm_offset) for name in ("q_norm", "k_norm") if name in children),
        "window": getattr(attention, "sliding_window", None),
        "module": attention,
    }
    if not attention.is_causal:
        raise UnsupportedError("its attention is not causal")
    read = Attention(**{**usual, **fields})
    kv_parts = 0 if read.kv_source is not None else 1 if read.keys_are_values else 2
    if sum(layer.out_features for layer in read.qkv) != (heads * (1 + read.gated) + kv_parts * read.kv_heads) * size:
        raise UnsupportedError(UNREADABLE)
    return read


def partial_rotary_size(attention: Any) -> int:
    return int(attention.head_dim * attention.config.rope_parameters.get("partial_rotary_factor", 1.0))


def read_dense(mlp: nn.Module) -> DenseFFN:
    children: dict[str, Any] = own_children(mlp)
    gate_up, down = read_siblings(mlp, "gate_up_proj", "gate_proj", "up_proj"), read_linear(children["down_proj"])
    if sum(layer.out_features for layer in gate_up) != 2 * down.in_features:
        raise UnsupportedError(UNREADABLE)
    activation = children["act_fn"] if "act_fn" in children else children["activation_fn"]
    return DenseFFN(gate_up=gate_up, down=down, activation=read_activation(activation))


def read_experts(experts: Any, *, activation: Activation | None = None, **fields: Any) -> Experts:
    """`activation` is for a family with a gate of its own. `fields` describe the router and any shared expert."""
    if has_output_norm(experts) or not (activation or has_default_gate(experts)):
        raise UnsupportedError(UNREADABLE)
    parameters = own_parameters(experts)
    if isinstance(experts, QuantExperts):
        gate_up, down = experts.up, experts.down
    else:
        weights = (experts.gate_up_proj, experts.down_proj)
        gate_up, down = (weight.mT if experts.is_transposed else weight for weight in weights)
    return Experts(
        gate_up=gate_up,
        down=down,
        gate_up_bias=parameters.get("gate_up_proj_bias"),
        down_bias=parameters.get("down_proj_bias"),
        activation=activation or read_activation(experts.act_fn),
        **fields,
    )


def read_router(router: Any) -> dict[str, Any]:
    """The fields of `Experts` for a router that holds its weight itself."""
    layer = nn.Linear.__new__(nn.Linear)
    nn.Module.__init__(layer)
    own_parameters(layer).update({"bias": None, **own_parameters(router)})
    layer.out_features, layer.in_features = router.weight.shape
    return {"router": layer, "top_k": router.top_k, "normalized": getattr(router, "norm_topk_prob", True)}
