"""What a runner needs from a device: the operations of a forward pass, a KV cache, and a sampler."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from thinbit.llm.batch import Slots
from thinbit.llm.forward import Ops
from thinbit.llm.kv_cache import KVCache
from thinbit.llm.sampling import Request
from thinbit.measure.graphs import run_and_capture
from thinbit.models.decoder import Decoder

Result = TypeVar("Result")


def finish_logits(logits: Tensor, divisor: float, cap: float | None) -> None:
    """In place, as `Decoder` describes it."""
    if (divisor := divisor * (cap or 1)) != 1:
        logits /= divisor
    if cap:
        logits.tanh_().mul_(cap)


def is_plain(device: torch.device) -> bool:
    """Whether `plain_torch` would change nothing."""
    on_gpu = (kind := device.type) == "cuda"
    if torch.is_grad_enabled() or torch.is_inference_mode_enabled() == on_gpu or torch.is_autocast_enabled(kind):
        return False
    return not on_gpu or torch.cuda.current_device() == device.index


@contextlib.contextmanager
def plain_torch(device: torch.device) -> Iterator[None]:
    """Without gradients or autocast. What a GPU's loop keeps between calls must not be inference tensors."""
    on_gpu = device.type == "cuda"
    with (
        torch.inference_mode(not on_gpu),
        torch.no_grad(),
        torch.autocast(device.type, enabled=False)
        if torch.is_autocast_enabled(device.type)
        else contextlib.nullcontext(),
        torch.cuda.device(device) if on_gpu else contextlib.nullcontext(),
    ):
        yield


class Backend(ABC):
    """The memory of `slots` sequences of up to `length` tokens."""

    chunk_tokens = 512
    """The most tokens of prompts in one pass."""
    graphed_tokens = 0
    """Prompts that are this short together are padded, and prefilled by a CUDA graph."""
    steps_ahead = 0
    """Steps that are queued behind the one whose tokens the host waits for."""
    ring_slack = 0
    """Places that a sliding window's ring buffer has beyond the window."""
    captures = True
    """False if a pass waits for the GPU, and so cannot be a CUDA graph."""
    chunk_inputs: Tensor | None = None
    """For a backend that can `reuse` the pass over a chunk: where its inputs are packed."""
    logits: Tensor
    tokens: Tensor
    """Each slot's last sampled token, and in `positions` its position: the input of the next step."""
    positions: Tensor

    def __init__(self, decoder: Decoder, slots: int, length: int, *, fp8_cache: bool) -> None:
        self.like = like = torch.empty_like(decoder.like)
        self.angles = decoder.rope
        self.cache = KVCache(decoder, slots, length, fp8=fp8_cache, slack=self.ring_slack)
        self.prompt_ends = like.new_empty((slots, len(like)))
        """The head's input for each prompt's last token."""
        self.graph_inputs = like.new_empty(3 * self.graphed_tokens + slots + 2, dtype=torch.int32)
        self.graphs: dict[Hashable, Any] = {}
        """CUDA graphs, or the CPU's programs."""

    @abstractmethod
    def start(self, request: Request) -> None: ...

    @abstractmethod
    def ops(self, positions: Tensor, slots: Slots | None) -> Ops[Any]: ...

    @abstractmethod
    def compute_logits(self, head: nn.Linear, x: Any) -> None:
        """Fills `logits`, from a row for each slot."""

    @abstractmethod
    def sample(self, fill_logits: Callable[[], object], graph: Hashable = None) -> None:
        """Queues `fill_logits` and the choice of each slot's next token. Calls with one `graph` do the same work."""

    @abstractmethod
    def next_tokens(self) -> list[int]:
        """Waits for the oldest `sample` that has not been read."""

    def reuse(self, name: Hashable, call: Callable[[], Result]) -> Result:
        """Runs a part of a prefill. Calls with one name do the same work on the same tensors."""
        return call()

    def finish_logits(self, divisor: float, cap: float | None) -> None:
        finish_logits(self.logits, divisor, cap)

    def reserve_for_prefill(self, tokens: int) -> None:  # noqa: B027
        """Runs at the start of a prefill's CUDA graph."""

    def replay(self, graph: Hashable, call: Callable[[], object]) -> None:
        """Runs `call`, on a GPU as the CUDA graph of that name. All graphs share one memory pool."""
        if graph is None or not self.tokens.is_cuda or not self.captures:
            call()
        elif graph in self.graphs:
            self.graphs[graph].replay()
        else:
            self.graphs[graph] = run_and_capture(call, self.tokens.device, next(iter(self.graphs.values()), None))
