"""`Generator`: checks a request, picks the fastest loop that can run the model, and collects its tokens."""

import contextlib
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cache
from typing import Any, cast

import torch
from torch import Tensor, nn

from thinbit.errors import ThinbitError, is_out_of_memory, refusing
from thinbit.io.data.chat import apply_template, has_template
from thinbit.kernels.jit.threads import safe_after_fork
from thinbit.llm import cpu_backend, own_prefill, transformers_loop
from thinbit.llm.backend import Backend
from thinbit.llm.captured_step import CapturedStep, signature
from thinbit.llm.cuda_backend import CudaBackend
from thinbit.llm.cuda_support import check_support
from thinbit.llm.prompts import Ids, context_length, extended, is_integer, read_inputs, read_prompts
from thinbit.llm.reused_backend import ReusedBackend, check_bounds
from thinbit.llm.rows import Rows, Streamer, streaming
from thinbit.llm.runner import Runner
from thinbit.llm.sampling import Request, checked_sampling
from thinbit.llm.torch_backend import TorchBackend
from thinbit.models.decoder import Decoder, UnsupportedError
from thinbit.models.marks import marks_of
from thinbit.models.reading import check_rope, read_decoder, without_peft
from thinbit.nn.sites import unwrap

NEW_TOKENS = 128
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

    Attributes:
        loop: What runs the model: "fused", "Llama", "CUDA graph" or "transformers".
        notes: Why the loop, or a part of it, is not the fastest one.
    """

    def __init__(self, model: nn.Module, tokenizer: Any = None, *, kv_cache: str = "float") -> None:
        self._model = cast(Any, unwrap(model))
        self._tokenizer = tokenizer
        self._fp8_cache = kv_cache == "fp8"
        if kv_cache not in ("float", "fp8"):
            raise ThinbitError(f"kv_cache: got {kv_cache!r}. Give 'float' or 'fp8'.")
        if not hasattr(self._model, "can_generate") or not self._model.can_generate():
            raise ThinbitError(f"model: {type(self._model).__name__} cannot generate. Use AutoModelForCausalLM.")
        if self._model.config.is_encoder_decoder:
            raise ThinbitError("model: is an encoder-decoder, which continues no prompt. Call its own generate.")
        self.loop = TRANSFORMERS
        self.notes: tuple[str, ...] = ()
        self._fused: ReusedBackend | None = None
        self._captured: tuple[list[object], CapturedStep | str] | None = None
        self._marks: list[object] = []
        """Of the model, when `_fused` last followed it."""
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
        seed: int | None = None,
        stop_tokens: int | Iterable[int] | None = None,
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
            seed: The same seed gives the same tokens. None takes a new one; torch's global generator is never used.
            stop_tokens: A row ends with the first of these. The default is the model's end tokens; () never stops.
            streamer: Such as transformers' `TextStreamer` or `TextIteratorStreamer`.
            inputs: What a vision-language model's processor gives beside the ids, such as `pixel_values`, for one
                prompt. The model's own forward prefills it.
        """
        with streaming(streamer):
            if (ids is None) == (input_ids is None):
                raise ThinbitError("ids: give the prompts once, as ids or as input_ids.")
            ids = cast(Ids, input_ids if ids is None else ids)
            vocabulary = self._model.get_input_embeddings().weight.shape[0]
            prompts = read_prompts(ids, attention_mask, vocabulary)
            inputs = read_inputs(without_peft(self._model), inputs, prompts, attention_mask)
            count = self._new_tokens(prompts, max_new_tokens)
            sampling = checked_sampling(temperature, top_k, top_p, seed)
            stop = set(self._stop_tokens(stop_tokens, vocabulary))
            padding = self._padding(vocabulary)
            rows = Rows([[] for _ in prompts], count, stop, padding, streamer)
            if streamer is not None:
                width = max(map(len, prompts))
                streamer.put(torch.tensor([[padding] * (width - len(prompt)) + prompt for prompt in prompts]))
            if count:
                self._run(
                    Request(
                        prompts=prompts, new_tokens=count, sampling=sampling, stop=stop, emit=rows.extend, inputs=inputs
                    )
                )
            return extended(ids, rows.tokens, padding)

    def chat(
        self, messages: str | Sequence[Mapping[str, str]], max_new_tokens: int | None = None, **options: Any
    ) -> str:
        """The model's answer, through its chat template. A string is one message from the user.

        `options` are those of `generate`.
        """
        try:
            ids = self._chat_ids(messages)
        except ThinbitError:
            with streaming(options.get("streamer")):
                raise
        tokens = self.generate(ids, max_new_tokens, **options)[len(ids) :]
        return str(self._tokenizer.decode(tokens, skip_special_tokens=True))

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_fused": None, "_captured": None, "_marks": [], "_lock": None, "_running": False}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _fused=None, _captured=None, _told=set(state["notes"]), _lock=threading.RLock())

    def _chat_ids(self, messages: str | Sequence[Mapping[str, str]]) -> list[int]:
        if self._tokenizer is None:
            raise ThinbitError("chat: needs a tokenizer. Build the Generator as Generator(model, tokenizer).")
        if not has_template(self._tokenizer):
            raise ThinbitError("chat: the tokenizer has no chat template. Tokenize the text, and call generate.")
        chat = [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
        with refusing("messages: the chat template fails", "Give a string, or dicts with 'role' and 'content'."):
            ids = apply_template(self._tokenizer, chat, add_generation_prompt=True, return_dict=True)["input_ids"]
        if ids and isinstance(ids[0], list):
            raise ThinbitError(
                "messages: holds several conversations. Apply the template, and give generate the batch."
            )
        return list(ids)

    def _run(self, request: Request) -> None:
        with self._lock:
            if self._running:
                raise ThinbitError("generate: was called from inside its own streamer. Use a second Generator.")
            self._running = True
            try:
                self._decode(request)
                return
            except (MemoryError, RuntimeError) as error:
                if not is_out_of_memory(error):
                    raise
                self._fused = self._captured = None
            finally:
                self._running = False
        # Raised out here, since the other error's traceback holds on to the memory.
        smaller = "" if self._fp8_cache or self.loop not in (FUSED, TORCH) else FP8_ADVICE
        raise ThinbitError(
            f"out of memory on {self._model.device} for {len(request.prompts)} prompt(s) of up to {request.length} "
            f"tokens, new ones included. Lower max_new_tokens or the batch{smaller}."
        )

    def _decode(self, request: Request) -> None:
        device = self._model.device
        native = self.loop == FUSED and device.type == "cpu"
        with _plain_torch(device), safe_after_fork() if native else contextlib.nullcontext():
            if self._decode_if_unchanged(request):
                return
            if (decoder := self._choose_loop(request.lengths)) is None:
                self._decode_in_transformers(request)
            elif self.loop == TORCH:
                backend = TorchBackend(decoder, len(request.prompts), request.length, fp8_cache=self._fp8_cache)
                self._run_on(backend, lambda: decoder, request)
            else:
                if self._fused is None or not (self._fused.holds(request) and self._fused.fits(decoder)):
                    self._fused = None  # frees its memory first
                    kind = CudaBackend if decoder.like.is_cuda else cpu_backend.CpuBackend
                    self._fused = kind(decoder, len(request.prompts), request.length, fp8_cache=self._fp8_cache)
                else:
                    self._fused.follow(decoder)
                self._marks = marks_of(self._model)
                self._decode_fused(lambda: decoder, request)

    def _decode_if_unchanged(self, request: Request) -> bool:
        """Replays the fused loop's graphs without reading the model, which takes as long as several tokens.

        Even the check of its marks takes that long, so on a GPU it runs beside the prefill, which a change discards.
        """
        if self._fused is None or not self._fused.can_replay(request, self._model.device):
            return False

        @cache
        def check() -> None:
            if self._marks != marks_of(self._model):
                raise _ChangedError
            try:
                check_rope(self._model.config.get_text_config(), request.lengths)
            except UnsupportedError:
                raise _ChangedError from None

        def read() -> Decoder:
            check()
            return read_decoder(self._model)

        try:
            if request.inputs or self._fused.like.is_cpu or not self._fused.has_rope(request):
                check()
            self._decode_fused(read, request, check)
        except _ChangedError:
            return False
        return True

    def _decode_fused(self, read: Callable[[], Decoder], request: Request, meanwhile: Action = lambda: None) -> None:
        assert self._fused is not None
        self.notes = self._fused.notes
        try:
            self._run_on(self._fused, read, request, meanwhile)
        finally:
            if self._fused.like.is_cuda:
                torch.cuda.current_stream().synchronize()  # steps may still be queued

    def _run_on(
        self, backend: Backend, read: Callable[[], Decoder], request: Request, meanwhile: Action = lambda: None
    ) -> None:
        prefilled = None
        if request.inputs:
            prefilled, request = own_prefill.prefill(without_peft(self._model), request)
        Runner(read, backend, request).generate(prefilled, meanwhile)

    def _decode_in_transformers(self, request: Request) -> None:
        if self._model.device.type == "cuda":
            try:
                step = self._captured_step(request)
            except UnsupportedError as reason:
                self._tell(*self.notes, f"Its step is not in a CUDA graph, which is slower still: {reason}.")
            else:
                self.loop = GRAPH
                self._tell(*self.notes, *step.notes)
                step.generate(self._model, request)
                return
        transformers_loop.run(self._model, request)

    def _captured_step(self, request: Request) -> CapturedStep:
        """A refusal is kept too, since finding it out costs several steps."""
        if self._captured is None or self._captured[0] != signature(self._model, request):
            signature(self._model, request)
            self._captured = None  # frees its memory first
            result: CapturedStep | str
            try:
                result = CapturedStep(self._model, request)
            except UnsupportedError as reason:
                result = str(reason)
            self._captured = signature(self._model, request), result  # a first call may set attributes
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

    def _new_tokens(self, prompts: list[list[int]], count: int | None) -> int:
        longest, context = max(map(len, prompts)), context_length(self._model)
        if count is None:
            count = NEW_TOKENS if context is None else max(1, min(NEW_TOKENS, context - longest))
        if not is_integer(count) or count < 0:
            raise ThinbitError(f"max_new_tokens: got {count!r}. Give a whole number, zero or more.")
        if context is not None and longest + count > context:
            raise ThinbitError(
                f"the prompt's {longest} tokens and {count} new ones exceed the model's context of {context}. "
                "Shorten the prompt, or lower max_new_tokens."
            )
        return int(count)

    def _stop_tokens(self, given: Any, vocabulary: int) -> list[int]:
        own = (self._model.generation_config.eos_token_id, getattr(self._tokenizer, "eos_token_id", None))
        tokens = []
        for each in own if given is None else (given.tolist() if isinstance(given, Tensor) else given,):
            tokens += list(each) if isinstance(each, Iterable) else [] if each is None else [each]
        valid = [int(token) for token in tokens if is_integer(token) and 0 <= token < vocabulary]
        if given is not None and len(valid) < len(tokens):
            raise ThinbitError(f"stop_tokens: got {given!r}. Give token ids from 0 to {vocabulary - 1}.")
        return valid

    def _padding(self, vocabulary: int) -> int:
        own = (self._model.generation_config.pad_token_id, getattr(self._tokenizer, "pad_token_id", None))
        tokens = [token for token in own if token is not None and 0 <= token < vocabulary]
        return int([*tokens, *self._stop_tokens(None, vocabulary), 0][0])


@contextlib.contextmanager
def _plain_torch(device: torch.device) -> Iterator[None]:
    """Without gradients or autocast. What a GPU's loop keeps between calls must not be inference tensors."""
    on_gpu = device.type == "cuda"
    with (
        torch.inference_mode(not on_gpu),
        torch.no_grad(),
        torch.autocast(device.type, enabled=False),
        torch.cuda.device(device) if on_gpu else contextlib.nullcontext(),
    ):
        yield
