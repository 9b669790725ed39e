"""The backend of thinbit's CPU kernels. A decoding step, with its sampling, is one native call."""

from collections.abc import Callable, Hashable
from functools import partial

import torch
from torch import Tensor, nn

from thinbit.compat.modules import PLAIN_TENSORS, own_parameters
from thinbit.kernels.attention.cpu import MAX_GROUP_VALUES, MAX_HEAD_SIZE
from thinbit.kernels.elementwise.cpu import copy
from thinbit.kernels.gemm.cpu.entries import DTYPES
from thinbit.kernels.jit import host
from thinbit.kernels.jit.program import Program
from thinbit.kernels.sampling.cpu import Sampler
from thinbit.llm import cpu_layers
from thinbit.llm.backend import Result
from thinbit.llm.batch import Slots
from thinbit.llm.cpu_ops import CpuOps
from thinbit.llm.reused_backend import ReusedBackend, tensors_of
from thinbit.llm.sampling import Request
from thinbit.models.decoder import Attention, Decoder, Experts, UnsupportedError

MAX_PROGRAMS = 6
"""The latest are kept, each with its activations."""


class CpuBackend(ReusedBackend):
    chunk_tokens = 256
    ring_slack = chunk_tokens  # a chunk is written to the cache before it attends

    def __init__(self, decoder: Decoder, slots: int, length: int, *, fp8_cache: bool) -> None:
        super().__init__(decoder, slots, length, fp8_cache=fp8_cache)
        self.prompt_ends = self.prompt_ends.float()
        self.sampler = Sampler(slots, decoder.head.out_features)
        self.logits, self.tokens, self.positions = self.sampler.logits, self.sampler.tokens, self.sampler.positions
        bounds = torch.arange(slots + 1, dtype=torch.int32, device="cpu")
        self._one_token_each = Slots((), bounds[:-1], bounds)
        self.chunk_inputs = bounds.new_empty(3 * self.chunk_tokens + slots + 1)
        self.program = Program()
        """The one that is being recorded."""
        self.follow(decoder)

    def adapt(self, decoder: Decoder) -> None:
        self.notes = cpu_layers.notes(decoder)

    def start(self, request: Request) -> None:
        super().start(request)
        self.sampler.start([len(prompt) - 1 for prompt in request.prompts], **request.sampling.settings())

    def ops(self, positions: Tensor, slots: Slots | None) -> CpuOps:
        return CpuOps(self.program, self.cache, self.rope, self.like.dtype, positions, slots or self._one_token_each)

    def compute_logits(self, head: nn.Linear, x: Tensor) -> None:
        cpu_layers.project(self.program, (head,), x, self.like.dtype, self.logits)

    def finish_logits(self, divisor: float, cap: float | None) -> None:
        if divisor != 1 or cap:
            copy(self.program, self.logits, self.logits, 1 / divisor, cap or 0.0)

    def reuse(self, name: Hashable, call: Callable[[], Result]) -> Result:
        """Recording a pass takes as long as several steps of a small model."""
        if name not in self.graphs:
            self.program = Program()
            result = call()
            self.graphs[name] = self.program, result
        self.graphs[name] = program, result = self.graphs.pop(name)
        if len(self.graphs) > MAX_PROGRAMS:
            del self.graphs[next(iter(self.graphs))]
        program.run()
        return result

    def sample(self, fill_logits: Callable[[], object], graph: Hashable = None) -> None:
        def record(*calls: Callable[[], object]) -> None:
            for call in calls:
                call()
            self.sampler.add_to(self.program)

        if graph is None:
            fill_logits()  # its parts run by themselves
            self.reuse(graph, record)
        else:
            self.reuse(graph, partial(record, fill_logits))

    def next_tokens(self) -> list[int]:
        tokens: list[int] = self.sampler.sampled.tolist()
        return tokens


def check_support(decoder: Decoder) -> None:
    """Each error's message completes a sentence about the fused loop."""
    if missing := host.missing_tool():
        raise UnsupportedError(missing)
    if decoder.like.dtype not in DTYPES:
        raise UnsupportedError("needs float32, bfloat16 or float16")
    if not all(type(each) in PLAIN_TENSORS and each.is_cpu for each in tensors_of(decoder)):
        raise UnsupportedError("needs all weights to be plain tensors on the CPU")
    for part in decoder.parts:
        stacks = (part.gate_up, part.down) if isinstance(part, Experts) else ()
        values = [value for value in vars(part).values() if not any(value is stack for stack in stacks)]
        values += [each for value in values if isinstance(value, tuple) for each in value]
        values += [own_parameters(value).get("bias") for value in values if isinstance(value, nn.Linear)]
        if not all(each.is_contiguous() and each.dtype in DTYPES for each in values if isinstance(each, Tensor)):
            raise UnsupportedError("needs norms and biases to be contiguous, and of at most 32 bits")
        if isinstance(part, Attention):
            group_values = part.heads // part.kv_heads * part.head_size
            if part.head_size > MAX_HEAD_SIZE or group_values > MAX_GROUP_VALUES:
                raise UnsupportedError(
                    f"needs a head size up to {MAX_HEAD_SIZE}, and {MAX_GROUP_VALUES} values of queries to a key"
                )
