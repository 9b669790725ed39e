"""The Llama family's loop on a GPU: each step is one CUDA graph, and the host stays ahead of it."""

import collections
import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from thinbit.llm import fused_layers
from thinbit.llm.fused_support import heads_of
from thinbit.llm.llama import Llama
from thinbit.llm.request import Request
from thinbit.llm.workspace import Chunk, Workspace
from thinbit.measure.graphs import run_and_capture

LENGTH_STEP = 256
"""The cache's length is a multiple of this, so that similar requests share it and its graphs."""
CHUNK_TOKENS, CHUNK_VALUES = 2048, 1 << 25
"""The most tokens that go through the model at once, and the most values between an MLP's products."""
SHORT_TOKENS, SHORT_STEP = 256, 32
"""Prompts this short would wait for Python, so they are padded to a multiple of the step, and get a graph too."""
AHEAD = 2
"""Steps that are queued behind the one whose token the host waits for."""
MOST_GRAPHS = 12

Piece = tuple[int, int, Sequence[int]]
"""A row, a position in it, and the ids from there on."""


class KernelLoop:
    """Keeps its workspace and graphs from one request to the next."""

    def __init__(self) -> None:
        self._space: Workspace | None = None
        self._sizes: Hashable = None
        self._graphs: dict[Hashable, torch.cuda.CUDAGraph] = {}
        self._inputs: dict[int, Tensor] = {}
        self._notes: dict[Hashable, tuple[str, ...]] = {}

    def _release(self) -> None:
        self._space, self._sizes, self._graphs, self._inputs, self._notes = None, None, {}, {}, {}

    def run(self, llama: Llama, request: Request, *, fp8_cache: bool) -> tuple[str, ...]:
        """Returns its notes on what it could not fuse."""
        space, model, sampling = self._workspace(llama, request, fp8_cache), llama.identity(), request.sampling
        space.set_rotations(llama, request.length)
        space.sampler.start(
            [len(prompt) - 1 for prompt in request.prompts],
            temperature=0.0 if sampling.greedy else sampling.temperature,
            top_k=sampling.top_k,
            top_p=sampling.top_p,
            seed=sampling.seed,
        )
        try:
            self._prefill(llama, space, model, request.prompts)
            self._decode(llama, space, model, request)
        finally:
            torch.cuda.current_stream().synchronize()
        if model not in self._notes:
            groups = [(g, g is b.gate_up) for b in llama.blocks for g in (b.qkv, (b.out,), b.gate_up, (b.down,))]
            self._notes = {model: fused_layers.notes([*groups, ((llama.head,), False)], len(request.prompts))}
        return self._notes[model]

    def _workspace(self, llama: Llama, request: Request, fp8_cache: bool) -> Workspace:
        heads, batch = heads_of(llama, fp8_cache=fp8_cache), len(request.prompts)
        sizes = (heads, batch, len(llama.blocks), len(llama.norm), llama.head.out_features, llama.norm.device)
        if self._space is None or sizes != self._sizes or len(self._space.cos) < request.length:
            self._release()
            self._space = Workspace(llama, heads, batch, -(-request.length // LENGTH_STEP) * LENGTH_STEP)
            self._sizes = sizes
        return self._space

    def _prefill(self, llama: Llama, space: Workspace, model: Hashable, prompts: Sequence[Sequence[int]]) -> None:
        tokens, device = sum(map(len, prompts)), llama.norm.device
        if tokens > SHORT_TOKENS:
            most = min(CHUNK_TOKENS, max(256, CHUNK_VALUES // llama.blocks[0].down.in_features // 256 * 256))
            for pieces in _packed(prompts, most):
                space.prefill(llama, _chunk(pieces, _indices(pieces).to(device, non_blocking=True)))
            space.first_tokens(llama)
            return
        pieces, padding = [(row, 0, prompt) for row, prompt in enumerate(prompts)], -tokens % SHORT_STEP
        indices, size = _indices([*pieces, (-1, 0, [prompts[-1][-1]] * padding)]), tokens + padding
        if size not in self._inputs:
            self._inputs[size] = torch.empty_like(indices, device=device)
        self._inputs[size].copy_(indices, non_blocking=True)

        def short() -> None:
            space.prefill(llama, _chunk(pieces, self._inputs[size], size))
            space.first_tokens(llama)

        self._replay((model, size), short, device)

    def _decode(self, llama: Llama, space: Workspace, model: Hashable, request: Request) -> None:
        graph, queued, events = self._graphs.get(model), 1, collections.deque([_event()])
        for step in itertools.count():
            # The first token does not wait for the step's kernels to be compiled.
            while (graph or step) and queued < min(step + 1 + AHEAD, request.new_tokens):
                if graph and queued > 1:
                    graph.replay()
                else:
                    graph = self._replay(model, lambda: space.step(llama), llama.norm.device)
                events.append(_event())
                queued += 1
            events.popleft().synchronize()
            if not request.emit(space.sampler.tokens_at([len(prompt) + step for prompt in request.prompts])):
                return

    def _replay(self, key: Hashable, call: Callable[[], None], device: torch.device) -> torch.cuda.CUDAGraph:
        """The least recently used graph makes room."""
        graph = self._graphs.pop(key, None)
        if graph:
            graph.replay()
        else:
            graph = run_and_capture(call, device, next(iter(self._graphs.values()), None))
        self._graphs = dict([*self._graphs.items(), (key, graph)][-MOST_GRAPHS:])
        return graph


def _event() -> Any:
    return torch.cuda.current_stream().record_event()


def _packed(prompts: Sequence[Sequence[int]], most: int) -> Iterator[list[Piece]]:
    """Whole prompts share a chunk while they fit. A longer one is cut into chunks of its own."""
    pieces: list[Piece] = []
    for row, prompt in enumerate(prompts):
        if pieces and sum(len(ids) for _, _, ids in pieces) + len(prompt) > most:
            yield pieces
            pieces = []
        if len(prompt) > most:
            yield from ([(row, start, prompt[start : start + most])] for start in range(0, len(prompt), most))
        else:
            pieces.append((row, 0, prompt))
    if pieces:
        yield pieces


def _indices(pieces: Sequence[Piece]) -> Tensor:
    """A chunk's tensors as one, for one copy to the GPU."""
    ids = [token for _, _, own in pieces for token in own]
    rows = [row for row, _, own in pieces for _ in own]
    positions = [start + offset for _, start, own in pieces for offset in range(len(own))]
    bounds = itertools.accumulate((len(own) for _, _, own in pieces), initial=0)
    return torch.tensor([*ids, *rows, *positions, *bounds], dtype=torch.int32, device="cpu", pin_memory=True)


def _chunk(pieces: Sequence[Piece], indices: Tensor, padded: int | None = None) -> Chunk:
    tokens = padded or sum(len(own) for _, _, own in pieces)
    ids, rows, positions = indices[: 3 * tokens].view(3, tokens)
    return Chunk(ids, rows, positions, indices[3 * tokens :], pieces[0][0], pieces[-1][0], pieces[0][1])
