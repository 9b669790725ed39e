"""The backend of torch's own operators, for whatever the CUDA and CPU backends refuse.

On a CPU, a small model spends as long in transformers' bookkeeping as it does reading 8-bit weights. This calls the
model's own linear layers, so it runs any plan, and does the rest with a third of the operations.
"""

import collections
import functools
from collections.abc import Callable, Hashable

import torch
from torch import Tensor, nn

from thinbit.kernels.elementwise.activation import Activation
from thinbit.llm.backend import Backend
from thinbit.llm.batch import Slots
from thinbit.llm.forward import Residual, Routed
from thinbit.llm.kv_cache import KVCache
from thinbit.llm.sampling import Request, sampler
from thinbit.llm.torch_mixers import TorchMixers, apply_norm
from thinbit.models.decoder import Decoder, DenseFFN, Experts, Layers, Stack
from thinbit.nn.grouped import rows_by_expert
from thinbit.nn.layers import for_one_row


class TorchBackend(Backend):
    """It holds on to the model's layers, so it serves one request."""

    def __init__(self, decoder: Decoder, slots: int, length: int, *, fp8_cache: bool) -> None:
        super().__init__(decoder, slots, length, fp8_cache=fp8_cache)
        self.captures = not any(isinstance(part, Experts) for part in decoder.parts)
        self.logits = self.like.new_empty((slots, decoder.head.out_features))

    def start(self, request: Request) -> None:
        like = self.like
        self.rope = {
            kind: table.to(like.dtype)
            for kind, table in self.angles.tables(request.rope_positions, like.device).items()
        }
        self.for_one_row = functools.cache(lambda layer: for_one_row(layer, like.dtype))
        self.positions = torch.tensor([len(prompt) - 1 for prompt in request.prompts], device=like.device)
        self.tokens = torch.empty_like(self.positions)
        self._choose = sampler(request.sampling, like.device)
        self._unread: collections.deque[Tensor] = collections.deque()

    def ops(self, positions: Tensor, slots: Slots | None) -> "TorchOps":
        return TorchOps(self.cache, self.rope, self.for_one_row, positions, slots)

    def compute_logits(self, head: nn.Linear, x: Tensor) -> None:
        self.logits.copy_(head(x))

    def sample(self, fill_logits: Callable[[], object], graph: Hashable = None) -> None:
        self.replay(graph, fill_logits)
        chosen = self._choose(self.logits)  # outside the graph, which cannot advance a private random generator
        self._unread.append(chosen)
        self.tokens.copy_(chosen.clamp(min=0))
        self.positions += 1

    def next_tokens(self) -> list[int]:
        return self._unread.popleft().tolist()


class TorchOps(TorchMixers):
    norm = staticmethod(apply_norm)
    scale = staticmethod(Tensor.mul_)

    def __init__(
        self,
        cache: KVCache,
        rope: dict[str | None, Tensor],
        for_one_row: Callable[[nn.Linear], Callable[[Tensor], Tensor]],
        positions: Tensor,
        slots: Slots | None,
    ) -> None:
        super().__init__(cache, rope, positions, slots)
        self.for_one_row = for_one_row

    def embed(self, table: nn.Module, tokens: Tensor) -> Tensor:
        hidden: Tensor = table(tokens)
        return hidden

    def project(self, layers: Layers, x: Tensor) -> Tensor:
        calls = map(self.for_one_row, layers) if x.shape[0] == 1 else layers
        outputs: list[Tensor] = [call(x) for call in calls]
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs, 1)

    def activate(self, activation: Activation, gate: Tensor, up: Tensor) -> Tensor:
        return activation(gate, up)

    def gate_up(self, ffn: DenseFFN, x: Tensor) -> Tensor:
        return ffn.activation(*self.project(ffn.gate_up, x).chunk(2, 1))

    def add(self, y: Tensor, to: Residual) -> Tensor:
        to.hidden.add_(apply_norm(y, to.post_norm) if to.post_norm else y, alpha=to.factor)
        if to.scale is not None:
            to.hidden.mul_(to.scale)
        return apply_norm(to.hidden, to.next_norm) if to.next_norm else to.hidden

    def add_linear(self, layer: nn.Linear, x: Tensor, to: Residual) -> Tensor:
        return self.add(self.project((layer,), x), to)

    def add_experts(self, experts: Experts, x: Tensor, routed: Routed, to: Residual) -> Tensor:
        logits = routed.logits.float() * experts.logit_factor
        top, chosen = logits.topk(experts.top_k)
        weights = top.softmax(1) if experts.normalized else logits.softmax(1).gather(1, chosen)
        if experts.expert_scales is not None:
            weights *= experts.expert_scales[chosen]
        ids, activation = chosen.flatten(), experts.activation
        inner = activation(*activation.split(by_expert(experts.gate_up, experts.gate_up_bias, x, ids)))
        outputs = by_expert(experts.down, experts.down_bias, inner, ids)
        y = (outputs.view(*weights.shape, -1) * weights[..., None]).sum(1).to(x.dtype)
        if routed.shared is not None and routed.shared_logit is not None:
            y.addcmul_(routed.shared_logit.sigmoid(), routed.shared)
        return self.add(y, to)


def by_expert(stack: Stack, bias: Tensor | None, x: Tensor, ids: Tensor) -> Tensor:
    """A row for each id, of which each row of x has equally many. It waits for the device."""
    if isinstance(stack, Tensor):
        y = x.new_empty((len(ids), stack.shape[1]))
        for expert, rows in rows_by_expert(ids):
            y[rows] = x[rows // (len(ids) // len(x))] @ stack[expert].T
    else:
        y = stack(x, ids)
    return y if bias is None else y + bias[ids]
