"""The gated delta rule in torch's operators. Both functions update the state in place, and compute in float32."""

from typing import NamedTuple

import torch
from torch import Tensor

CHUNK = 64


class Tokens(NamedTuple):
    """Each is [token, value head, ...]."""

    queries: Tensor
    keys: Tensor
    values: Tensor
    log_decay: Tensor
    beta: Tensor


def step(states: Tensor, tokens: Tokens) -> Tensor:
    """One token for each of `states`, which is [token, head, key size, value size]."""
    queries, keys, values, log_decay, beta = tokens
    states *= log_decay.exp()[..., None, None]
    update = beta[..., None, None] * (values[:, :, None] - keys[:, :, None] @ states)
    states.addcmul_(keys[..., None], update)
    return (queries[:, :, None] @ states)[:, :, 0]


def chunked(state: Tensor, tokens: Tokens) -> Tensor:
    """Consecutive tokens of one sequence. Inside a chunk, the updates solve one triangular system."""
    outputs = []
    for chunk in zip(*(each.transpose(0, 1).split(CHUNK, 1) for each in tokens), strict=True):
        queries, keys, values, log_decay, beta = chunk
        total = log_decay.cumsum(1)[..., None]
        between = (total - total.mT).tril().exp().tril()  # the decay from one token to a later one
        wanted = beta[..., None] * (values - total.exp() * keys @ state)
        overlaps = beta[..., None] * (keys @ keys.mT) * between
        updates = torch.linalg.solve_triangular(overlaps, wanted, upper=False, unitriangular=True)
        outputs.append(total.exp() * queries @ state + (queries @ keys.mT * between) @ updates)
        state.mul_(total[:, -1:].exp()).baddbmm_(((total[:, -1:] - total).exp() * keys).mT, updates)
    return torch.cat(outputs, 1).transpose(0, 1)
