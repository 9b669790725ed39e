"""The host's side of generating: chunked prefill, and then a decoding loop that stays ahead of the device."""

from collections.abc import Callable, Iterable, Sequence
from functools import cached_property, partial
from typing import Any

from torch import Tensor

from thinbit.llm.backend import Backend
from thinbit.llm.batch import PADDING, Slots, Span, chunks, pack, padded_size
from thinbit.llm.forward import forward
from thinbit.llm.own_prefill import Prefilled
from thinbit.llm.sampling import Request
from thinbit.models.decoder import Decoder

HEAD = "head"
STEP = "step"
"""The name of a decoding step's graph. That of a prefill is its count of tokens."""


class Runner:
    """Serves one request, with prompt i in slot i. If the backend has all its graphs, the model is never `read`."""

    def __init__(self, read: Callable[[], Decoder], backend: Backend, request: Request) -> None:
        self._read, self.backend, self.request = read, backend, request
        backend.start(request)

    @cached_property
    def decoder(self) -> Decoder:
        return self._read()

    def forward(self, tokens: Tensor, positions: Tensor, slots: Slots | None) -> Any:
        """Adds the tokens to the KV cache, and returns the head's input for each.

        `pack` makes the arguments, for any number of tokens a sequence. None for `slots` is one token for every slot,
        in order. Then the host need not know the tokens or positions, and the backend may use its decoding kernels.
        """
        return forward(self.decoder, self.backend.ops(positions, slots), tokens)

    def generate(self, prefilled: Prefilled | None = None, meanwhile: Callable[[], object] = lambda: None) -> None:
        """`meanwhile` runs while the device works on the prompts, before any token is emitted."""
        backend, count = self.backend, self.request.new_tokens
        if prefilled is None:
            self._prefill(self.request.prompts)
        else:
            prefilled.copy_to(backend.cache)
            backend.sample(partial(backend.logits.copy_, prefilled.logits))
        queued = 1
        for step in range(count):
            # The first token does not wait for a step's kernels to be compiled.
            ahead = backend.steps_ahead if step or STEP in backend.graphs else 0
            while queued < min(step + 1 + ahead, count):
                backend.sample(self.step, graph=STEP)
                queued += 1
            if step == 0:
                meanwhile()
            if not self.request.emit(backend.next_tokens()):
                return

    def step(self) -> None:
        """Fills the logits for the token after each slot's last."""
        self._fill_logits(self.forward(self.backend.tokens, self.backend.positions, None))

    def _fill_logits(self, x: Any) -> None:
        self.backend.compute_logits(self.decoder.head, x)
        self.backend.finish_logits(self.decoder.logit_divisor, self.decoder.logit_cap)

    def _prefill(self, prompts: Sequence[Sequence[int]]) -> None:
        backend, device = self.backend, self.backend.like.device
        tokens = sum(map(len, prompts))
        batches: Iterable[tuple[Tensor, Tensor, Slots]]
        if tokens <= backend.graphed_tokens:
            graph = padded_size(tokens)
            (spans,) = chunks(prompts, tokens)
            padding = Span(PADDING, 0, [prompts[-1][-1]] * (graph - tokens))
            batches = [pack([*spans, padding], device, backend.graph_inputs)]
        else:
            graph = None
            batches = (pack(spans, device, backend.chunk_inputs) for spans in chunks(prompts, backend.chunk_tokens))

        def fill_logits() -> None:
            backend.reserve_for_prefill(graph or 0)
            for batch in batches:
                self._prefill_chunk(*batch)
            backend.reuse(HEAD, partial(self._fill_logits, backend.prompt_ends))

        backend.sample(fill_logits, graph=graph)

    def _prefill_chunk(self, tokens: Tensor, positions: Tensor, slots: Slots) -> None:
        shape = tuple((span.slot, len(span.tokens)) for span in slots.spans)
        x = self.backend.reuse(shape, partial(self.forward, tokens, positions, slots))
        own = [span.slot for span in slots.spans if span.slot != PADDING]
        last_tokens = slots.bounds[1 : len(own) + 1] - 1
        self.backend.prompt_ends[own[0] : own[-1] + 1] = x.index_select(0, last_tokens)
