"""`Generator`: checks a request, picks the fastest loop that can run the model, and collects its tokens."""

import contextlib
import threading
import warnings
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import cache
from inspect import signature as signature_of
from typing import Any, cast

import torch
from torch import Tensor, nn

from thinbit.errors import ThinbitError, is_out_of_memory
from thinbit.kernels.jit.threads import safe_after_fork
from thinbit.llm import arguments, cpu_backend, own_prefill, scheduling, transformers_loop
from thinbit.llm.backend import Backend, plain_torch
from thinbit.llm.captured_step import CapturedStep, signature
from thinbit.llm.cuda_backend import CudaBackend
from thinbit.llm.cuda_support import check_support
from thinbit.llm.prompts import (
    Chat,
    Ids,
    extended,
    is_one_prompt,
    read_chats,
    read_inputs,
    read_prompts,
    split_template_arguments,
)
from thinbit.llm.request import Request
from thinbit.llm.reused_backend import ReusedBackend, check_bounds
from thinbit.llm.rows import Rows, Scored, Streamer, streaming
from thinbit.llm.runner import Runner
from thinbit.llm.sampling import LogitsProcessor, Sampling, checked_sampling
from thinbit.llm.sampling import Request as Batch
from thinbit.llm.scheduler import Scheduler
from thinbit.llm.speculation.draft import NO_DRAFTS, Draft
from thinbit.llm.text import Detokenizer, checked_stop
from thinbit.llm.torch_backend import TorchBackend
from thinbit.models.decoder import Decoder, UnsupportedError
from thinbit.models.marks import marks_of
from thinbit.models.reading import check_rope, read_decoder, rope_limit, without_peft
from thinbit.nn.sites import unwrap

TOOL_TOKENS = ("[TOOL_CALLS]", "[ARGS]", "<|python_tag|>")
"""Special tokens that mark a call of a tool, and so stay in the text."""
FP8_ADVICE = ", or pass kv_cache='fp8' to the Generator"
FUSED, TORCH, GRAPH, TRANSFORMERS = "fused", "Llama", "CUDA graph", "transformers"
"""The values of `Generator.loop`."""
Action = Callable[[], object]


class SlowLoopWarning(UserWarning):
    pass


class _ChangedError(Exception):
    """The model is not the one that the graphs were captured from."""


def told_by_notes() -> contextlib.AbstractContextManager[object]:
    """For a caller that shows `notes` itself."""
    return warnings.catch_warnings(action="ignore", category=SlowLoopWarning)


class Generator:
    """Generates from a causal language model of transformers, float or quantized, without copying its weights.

    It looks at the model anew at every call, so the model may be quantized or moved in between.

    Args:
        model: The families in docs/generation.md get thinbit's own loop, with peft's LoRA on linear layers. Any other
            runs transformers' code, with a warning.
        tokenizer: Needed for `chat`. Its end token becomes one of the default stop tokens.
        kv_cache: "float" is the model's dtype. "fp8" quantizes keys and values, to about half of 16 bits' memory.
        draft: What guesses tokens for speculative decoding: "ngram", "mtp", or a smaller model with the same tokenizer.

    Attributes:
        loop: What runs the model: "fused", "Llama", "CUDA graph" or "transformers".
        notes: Why the loop, or a part of it, is not the fastest one.
    """

    def __init__(self, model: nn.Module, tokenizer: Any = None, *, kv_cache: str = "float", draft: Any = None) -> None:
        self._model = cast(Any, unwrap(model))
        self._tokenizer = tokenizer
        self._fp8_cache = kv_cache == "fp8"
        if kv_cache not in ("float", "fp8"):
            raise ThinbitError(f"kv_cache: got {kv_cache!r}. Give 'float' or 'fp8'.")
        if not hasattr(self._model, "can_generate") or not self._model.can_generate():
            raise ThinbitError(f"model: {type(self._model).__name__} cannot generate. Use AutoModelForCausalLM.")
        if self._model.config.is_encoder_decoder:
            raise ThinbitError("model: is an encoder-decoder, which continues no prompt. Call its own generate.")
        self._draft = None if draft is None else Draft(draft, self._model)
        self.loop = TRANSFORMERS
        self.notes: tuple[str, ...] = ()
        self._fused: ReusedBackend | None = None
        self._captured: tuple[list[object], CapturedStep | str] | None = None
        self._kept: scheduling.Kept | None = None
        self._marks: list[object] = []
        """Of the model, when `_fused` last followed it."""
        self._detokenizers: dict[tuple[str, ...], Detokenizer] = {}
        self._told: set[str] = set()
        self._lock = threading.RLock()
        self._running = False
        self._choose_loop()

    def generate(
        self,
        ids: Ids | None = None,
        max_new_tokens: int | None = None,
        *,
        input_ids: Ids | None = None,
        attention_mask: Tensor | None = None,
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float = 1.0,
        min_p: float = 0.0,
        seed: int | None = None,
        stop_tokens: int | Iterable[int] | None = None,
        stop: str | Sequence[str] | None = None,
        repetition_penalty: float = 1.0,
        presence_penalty: float = 0.0,
        frequency_penalty: float = 0.0,
        logit_bias: Mapping[int, float] | None = None,
        logits_processor: LogitsProcessor | Sequence[LogitsProcessor] | None = None,
        json_schema: Mapping[str, Any] | str | None = None,
        logprobs: int | None = None,
        prompt_logprobs: int | None = None,
        streamer: Streamer | None = None,
        **inputs: Any,
    ) -> Any:
        """Returns the prompts with their new tokens, in the form in which they were given.

        Args:
            ids: One prompt, as a list or a 1-D tensor; a list of prompts of any lengths; or a 2-D tensor. In a 2-D
                result, the rows that stopped early are filled with the model's padding token.
            max_new_tokens: The default is 128, or what the model's context has room for.
            input_ids: Another name for `ids`, so that `**tokenizer(...)` works.
            attention_mask: 0 where a tensor of ids holds padding, on either side.
            temperature: 0 takes the likeliest token. The model's own sampling settings and penalties are not used.
            top_k: Samples among this many of the likeliest tokens.
            top_p: Samples among the likeliest tokens that together reach this probability.
            min_p: Samples among the tokens that have at least this share of the likeliest one's probability.
            seed: The same seed gives the same tokens. None takes a new one; torch's global generator is never used.
            stop_tokens: A row ends with the first of these. The default is the model's end tokens; () never stops.
            stop: A row also ends with the token that completes one of these strings.
            repetition_penalty: As in transformers. The next two are as in OpenAI's API, and count only new tokens.
            logit_bias: Is added to the logits of these tokens.
            logits_processor: One or several, as in transformers. Each is called with one row at a time.
            json_schema: The new text is JSON that follows it, unless `max_new_tokens` cuts it short.
            logprobs: With this or the next, the result is a tuple of `output`, `logprobs` and `prompt_logprobs`.
                Each token comes with this many of the likeliest ones.
            streamer: Such as transformers' `TextStreamer` or `TextIteratorStreamer`.
            inputs: What a vision-language model's processor gives beside the ids, such as `pixel_values`, for one
                prompt. The model's own forward prefills it.
        """
        with streaming(streamer):
            if (ids is None) == (input_ids is None):
                raise ThinbitError("ids: give the prompts once, as ids or as input_ids.")
            ids = cast(Ids, input_ids if ids is None else ids)
            vocabulary = arguments.vocabulary_of(self._model)
            prompts = read_prompts(ids, attention_mask, vocabulary)
            inputs = read_inputs(without_peft(self._model), inputs, prompts, attention_mask)
            count = arguments.new_tokens(self._model, prompts, max_new_tokens)
            ends = set(arguments.stop_tokens(self._model, self._tokenizer, stop_tokens, vocabulary))
            sampling = self._sampling(
                ends,
                *(temperature, top_k, top_p, seed),
                min_p=min_p,
                repetition_penalty=repetition_penalty,
                presence_penalty=presence_penalty,
                frequency_penalty=frequency_penalty,
                logit_bias=logit_bias,
                logits_processor=logits_processor,
                json_schema=json_schema,
                logprobs=logprobs,
                prompt_logprobs=prompt_logprobs,
            )
            strings = checked_stop(stop)
            texts = [self._detokenizer().stream(strings, after=prompt) for prompt in prompts] if strings else []
            padding = arguments.padding_token(self._model, self._tokenizer, vocabulary)
            rows = Rows(len(prompts), count, ends, padding, streamer, texts)
            if streamer is not None:
                width = max(map(len, prompts))
                streamer.put(torch.tensor([[padding] * (width - len(prompt)) + prompt for prompt in prompts]))
            if count or prompt_logprobs is not None:
                batch = Batch(
                    prompts=prompts, new_tokens=count, sampling=sampling, stop=ends, emit=rows.extend, inputs=inputs
                )
                self._run(batch, rows, repeatable=seed is not None and not sampling.greedy)
            return rows.result(extended(ids, rows.tokens, padding), sampling, is_batch=not is_one_prompt(ids))

    def chat(self, messages: Chat | Sequence[Chat], max_new_tokens: int | None = None, **options: Any) -> Any:
        """The model's answer, through its chat template. A string is one message from the user.

        A list of strings or of conversations gives a list of answers. `options` are those of `generate`, and the
        template's, such as `tools` and `enable_thinking`. The text ends before any `stop` string.
        """
        try:
            template, options = split_template_arguments(
                self._tokenizer, options, signature_of(self.generate).parameters
            )
            prompts, is_batch = read_chats(self._tokenizer, messages, template)
        except ThinbitError:
            with streaming(options.get("streamer")):
                raise
        result = self.generate(prompts if is_batch else prompts[0], max_new_tokens, **options)
        output = result.output if isinstance(result, Scored) else result
        rows = [row[len(prompt) :] for row, prompt in zip(output if is_batch else [output], prompts, strict=True)]
        if (stop := checked_stop(options.get("stop"))) or template.get("tools"):
            texts = [self._detokenizer(TOOL_TOKENS if template.get("tools") else ()).text(row, stop) for row in rows]
        else:
            texts = [str(self._tokenizer.decode(row, skip_special_tokens=True)) for row in rows]
        answer = texts if is_batch else texts[0]
        return result._replace(output=answer) if isinstance(result, Scored) else answer

    def request(
        self,
        ids: Sequence[int] | Tensor,
        max_new_tokens: int | None = None,
        *,
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float = 1.0,
        seed: int | None = None,
        stop_tokens: int | Iterable[int] | None = None,
        **options: Any,
    ) -> Request:
        """One prompt for a `scheduler`, with the sampling options of `generate`. It takes no stop strings."""
        vocabulary = arguments.vocabulary_of(self._model)
        prompts = read_prompts(ids, None, vocabulary)
        if len(prompts) > 1:
            raise ThinbitError("ids: holds several prompts. Make a request for each.")
        count = arguments.new_tokens(self._model, prompts, max_new_tokens)
        ends = frozenset(arguments.stop_tokens(self._model, self._tokenizer, stop_tokens, vocabulary))
        return Request(prompts[0], count, self._sampling(ends, temperature, top_k, top_p, seed, **options), ends)

    def scheduler(self, *, max_running: int | None = None, cache_tokens: int | None = None) -> Scheduler:
        """For requests that come and go. It has its own KV cache, and the model must not change while it is used.

        Args:
            max_running: The most sequences in one step. The default is 512 on a GPU, and otherwise 64.
            cache_tokens: The default is what a GPU has room for. On a CPU it is the context, or 32,768 if that is more.
        """
        running = arguments.optional_count("max_running", max_running)
        sizes = scheduling.Sizes(running=running, tokens=arguments.optional_count("cache_tokens", cache_tokens))
        with self._lock:
            self._fused = self._captured = self._kept = None
            return self._new_scheduler(self._choose_loop(), sizes, {})

    def __getstate__(self) -> dict[str, Any]:
        kept = dict.fromkeys(("_fused", "_captured", "_kept", "_lock"))
        return vars(self) | kept | {"_marks": [], "_detokenizers": {}, "_running": False}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"_draft": None} | state, _fused=None, _captured=None, _kept=None, _detokenizers={})
        vars(self).update(_told=set(state["notes"]), _lock=threading.RLock())

    def _sampling(self, ends: Collection[int], *cuts: Any, **options: Any) -> Sampling:
        vocabulary = arguments.logit_count(self._model)
        return checked_sampling(*cuts, **options, vocabulary=vocabulary, tokenizer=self._tokenizer, stop=ends)

    def _detokenizer(self, keep: tuple[str, ...] = ()) -> Detokenizer:
        if self._tokenizer is None:
            raise ThinbitError("stop: needs a tokenizer. Build the Generator as Generator(model, tokenizer).")
        if keep not in self._detokenizers:
            self._detokenizers[keep] = Detokenizer(self._tokenizer, keep)
        return self._detokenizers[keep]

    def _run(self, batch: Batch, rows: Rows, *, repeatable: bool) -> None:
        with self._lock:
            if self._running:
                raise ThinbitError("generate: was called from inside its own streamer. Use a second Generator.")
            self._running = True
            try:
                drafts = self._draft is not None and not batch.inputs
                paged = self.loop in (FUSED, TORCH) and scheduling.is_faster(batch, repeatable=repeatable)
                if drafts or paged or not batch.sampling.plain or not self._decode_if_it_fits(batch, rows):
                    self._schedule(batch, rows)
                if self._draft and (batch.inputs or batch.sampling.processors):
                    self._tell(*dict.fromkeys((*self.notes, NO_DRAFTS)))
            finally:
                self._running = False

    def _decode_if_it_fits(self, batch: Batch, rows: Rows) -> bool:
        """As one static batch. False if the scheduler may do with less memory."""
        try:
            self._decode(batch)
            return True
        except (MemoryError, RuntimeError) as error:
            if not is_out_of_memory(error):
                raise
            self._fused = self._captured = self._kept = None
        if len(batch.prompts) > 1 and not any(rows.tokens):
            return False
        # Raised out here, since the other error's traceback holds on to the memory.
        smaller = "" if self._fp8_cache or self.loop not in (FUSED, TORCH) else FP8_ADVICE
        raise ThinbitError(
            f"out of memory on {self._model.device} for {len(batch.prompts)} prompt(s) of up to {batch.length} "
            f"tokens, new ones included. Lower max_new_tokens or the batch{smaller}."
        )

    def _schedule(self, batch: Batch, rows: Rows) -> None:
        ends = frozenset(batch.stop)
        requests = [
            Request(prompt, batch.new_tokens, batch.sampling, ends, row) for row, prompt in enumerate(batch.prompts)
        ]
        decoder, limit = self._choose_loop(), rope_limit(self._model.config.get_text_config())
        if decoder is None or batch.inputs or batch.length > (limit or batch.length):
            scheduling.run(self._new_scheduler(None, scheduling.Sizes(), batch.inputs), requests, rows)
            return
        sizes, marks = scheduling.Sizes.of(requests, decoder.like.device), marks_of(self._model)
        marks += self._draft.marks() if self._draft else ()
        kept, self._kept = self._kept, None
        if kept is None or kept.marks != marks or not kept.sizes.cover(sizes):
            kept = self._fused = None  # frees their memory first
            kept = scheduling.Kept(self._new_scheduler(decoder, sizes, {}), sizes, marks)
        self.notes = kept.scheduler.notes
        with kept.using(decoder) as scheduler:
            scheduling.run(scheduler, requests, rows)
        self._kept = kept if kept.is_small else None

    def _new_scheduler(self, decoder: Decoder | None, sizes: scheduling.Sizes, inputs: Mapping[str, Any]) -> Scheduler:
        if decoder is None:
            scheduler = scheduling.own_scheduler(without_peft(self._model) if inputs else self._model, inputs)
            self.loop = TRANSFORMERS
            self._tell(*self.notes, *scheduler.notes, *([NO_DRAFTS] if self._draft else []))
        else:
            drafter = self._draft.speculator(decoder) if self._draft else None
            scheduler = scheduling.paged_scheduler(self._model, decoder, sizes, drafter, fp8=self._fp8_cache)
            scheduler.notes += drafter.source.notes if drafter else ()
            self.notes = scheduler.notes
        return scheduler

    def _decode(self, batch: Batch) -> None:
        device = self._model.device
        native = self.loop == FUSED and device.type == "cpu"
        with plain_torch(device), safe_after_fork() if native else contextlib.nullcontext():
            if self._decode_if_unchanged(batch):
                return
            if (decoder := self._choose_loop(batch.lengths)) is None:
                self._decode_in_transformers(batch)
            elif self.loop == TORCH:
                backend = TorchBackend(decoder, len(batch.prompts), batch.length, fp8_cache=self._fp8_cache)
                self._run_on(backend, lambda: decoder, batch)
            else:
                if self._fused is None or not (self._fused.holds(batch) and self._fused.fits(decoder)):
                    self._fused = None  # frees its memory first
                    kind = CudaBackend if decoder.like.is_cuda else cpu_backend.CpuBackend
                    self._fused = kind(decoder, len(batch.prompts), batch.length, fp8_cache=self._fp8_cache)
                else:
                    self._fused.follow(decoder)
                self._marks = marks_of(self._model)
                self._decode_fused(lambda: decoder, batch)

    def _decode_if_unchanged(self, batch: Batch) -> bool:
        """Replays the fused loop's graphs without reading the model, which takes as long as several tokens.

        Even the check of its marks takes that long, so on a GPU it runs beside the prefill, which a change discards.
        """
        if self._fused is None or not self._fused.can_replay(batch, self._model.device):
            return False

        @cache
        def check() -> None:
            if self._marks != marks_of(self._model):
                raise _ChangedError
            try:
                check_rope(self._model.config.get_text_config(), batch.lengths)
            except UnsupportedError:
                raise _ChangedError from None

        def read() -> Decoder:
            check()
            return read_decoder(self._model)

        try:
            if batch.inputs or self._fused.like.is_cpu or not self._fused.has_rope(batch):
                check()
            self._decode_fused(read, batch, check)
        except _ChangedError:
            return False
        return True

    def _decode_fused(self, read: Callable[[], Decoder], batch: Batch, meanwhile: Action = lambda: None) -> None:
        assert self._fused is not None
        self.notes = self._fused.notes
        try:
            self._run_on(self._fused, read, batch, meanwhile)
        finally:
            if self._fused.like.is_cuda:
                torch.cuda.current_stream().synchronize()  # steps may still be queued

    def _run_on(
        self, backend: Backend, read: Callable[[], Decoder], batch: Batch, meanwhile: Action = lambda: None
    ) -> None:
        prefilled = None
        if batch.inputs:
            prefilled, batch = own_prefill.prefill(without_peft(self._model), batch)
        Runner(read, backend, batch).generate(prefilled, meanwhile)

    def _decode_in_transformers(self, batch: Batch) -> None:
        if self._model.device.type == "cuda":
            try:
                step = self._captured_step(batch)
            except UnsupportedError as reason:
                self._tell(*self.notes, f"Its step is not in a CUDA graph, which is slower still: {reason}.")
            else:
                self.loop = GRAPH
                self._tell(*self.notes, *step.notes)
                step.generate(self._model, batch)
                return
        transformers_loop.run(self._model, batch)

    def _captured_step(self, batch: Batch) -> CapturedStep:
        """A refusal is kept too, since finding it out costs several steps."""
        if self._captured is None or self._captured[0] != signature(self._model, batch):
            signature(self._model, batch)
            self._captured = None  # frees its memory first
            result: CapturedStep | str
            try:
                result = CapturedStep(self._model, batch)
            except UnsupportedError as reason:
                result = str(reason)
            self._captured = signature(self._model, batch), result  # a first call may set attributes
        if isinstance(step := self._captured[1], str):
            raise UnsupportedError(step)
        return step

    def _tell(self, *notes: str) -> None:
        """Each note is a warning once."""
        self.notes = notes
        for note in notes:
            if note not in self._told:
                self._told.add(note)
                warnings.warn(note, SlowLoopWarning, stacklevel=4)

    def _choose_loop(self, lengths: range = range(0)) -> Decoder | None:
        """Sets `loop` and `notes`. Returns None for a model that goes through transformers."""
        if self._model.device.type == "meta":
            raise ThinbitError("model: is on the meta device, and has no weights. Load them first.")
        decoder, note = None, None
        try:
            decoder = read_decoder(self._model, lengths)
            self.loop = TORCH
            check_bounds(decoder)
            if decoder.like.is_cuda:
                check_support(decoder, fp8_cache=self._fp8_cache)
                self.loop = FUSED
            elif decoder.like.is_cpu:
                cpu_backend.check_support(decoder)
                self.loop = FUSED
        except UnsupportedError as reason:
            if decoder:
                note = f"Generating with torch's operators, which is slower: the fused loop {reason}."
            elif self._fp8_cache:
                message = f"kv_cache: fp8 needs thinbit's own loop, but {reason}. Leave it at 'float'."
                raise ThinbitError(message) from None
            else:
                self.loop = TRANSFORMERS
                note = f"Generating through transformers, which is slower: {reason}."
                if self._model.training:
                    note += " It is in training mode, so any dropout is on: call model.eval()."
        if self.loop != FUSED:
            self._fused = None
        if decoder:
            self._captured = None
        self._tell(*filter(None, [note]))
        return decoder
