"""RoPE in complex numbers, as real arithmetic. Inductor generates no code for those, so nothing would fuse with it."""

import operator
from typing import Any

import torch
from torch import Tensor, fx

MULTIPLICATIONS = (operator.mul, torch.mul, "mul")


def as_real_arithmetic(graph: fx.Graph) -> None:
    """Rewrites each `view_as_real(view_as_complex(x) * turns)` in one of Dynamo's graphs."""
    for node in graph.find_nodes(op="call_function", target=torch.view_as_real):
        product = node.args[0] if node.args else None
        if not (isinstance(product, fx.Node) and product.target in MULTIPLICATIONS and len(product.args) == 2):
            continue
        factors: tuple[Any, ...] = product.args
        for viewed, turns in (factors, factors[::-1]):
            if _is_complex(viewed) and _is_complex(turns) and _is_only_read_by(viewed, product, node):
                node.target, node.args = _multiply, (viewed.args[0], turns)
                graph.erase_node(product)
                graph.erase_node(viewed)
                break


def _is_complex(value: object) -> bool:
    example = value.meta.get("example_value") if isinstance(value, fx.Node) else None
    return isinstance(example, Tensor) and example.is_complex()


def _is_only_read_by(viewed: fx.Node, product: fx.Node, result: fx.Node) -> bool:
    """The product moves to the place of its view, so nothing may lie between them that could change a factor."""
    if viewed.target is not torch.view_as_complex or not viewed.args or product.args[0] is product.args[1]:
        return False
    return len(viewed.users) == len(product.users) == 1 and product.next is result


def _multiply(pairs: Tensor, turns: Tensor) -> Tensor:
    parts = torch.view_as_real(turns.resolve_conj())
    signs = torch.arange(2, device=pairs.device) * 2 - 1
    return pairs * parts[..., :1] + pairs.flip(-1) * (parts[..., 1:] * signs)
