"""`Generator`: checks a request, hands it to a loop, and collects its tokens."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from inspect import signature as signature_of
from typing import Any, cast

import torch
from torch import Tensor, nn

from thinbit.errors import ThinbitError
from thinbit.llm import arguments, scheduling
from thinbit.llm.loops import FUSED as FUSED
from thinbit.llm.loops import TRANSFORMERS as TRANSFORMERS
from thinbit.llm.loops import Loops
from thinbit.llm.loops import SlowLoopWarning as SlowLoopWarning
from thinbit.llm.loops import told_by_notes as told_by_notes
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
from thinbit.llm.rows import Rows, Scored, Streamer, streaming
from thinbit.llm.sampling import LogitsProcessor, Sampling, checked_sampling
from thinbit.llm.sampling import Request as Batch
from thinbit.llm.scheduler import Scheduler
from thinbit.llm.speculation.draft import Draft
from thinbit.llm.text import Detokenizer, checked_stop
from thinbit.models.reading import without_peft
from thinbit.nn.sites import unwrap

TOOL_TOKENS = ("[TOOL_CALLS]", "[ARGS]", "<|python_tag|>")
"""Special tokens that mark a call of a tool, and so stay in the text."""


class Generator(Loops):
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
        inner = cast(Any, unwrap(model))
        if kv_cache not in ("float", "fp8"):
            raise ThinbitError(f"kv_cache: got {kv_cache!r}. Give 'float' or 'fp8'.")
        if not hasattr(inner, "can_generate") or not inner.can_generate():
            raise ThinbitError(f"model: {type(inner).__name__} cannot generate. Use AutoModelForCausalLM.")
        if inner.config.is_encoder_decoder:
            raise ThinbitError("model: is an encoder-decoder, which continues no prompt. Call its own generate.")
        self._tokenizer = tokenizer
        self._detokenizers: dict[tuple[str, ...], Detokenizer] = {}
        checked = draft if draft is None or isinstance(draft, Draft) else Draft(draft, inner)
        super().__init__(inner, checked, fp8_cache=kv_cache == "fp8")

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
            strings = checked_stop(stop)
            ends |= arguments.special_stops(self._tokenizer, strings)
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
            arguments.check_processors(sampling.processors, len(prompts))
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
        arguments.check_request_options(options)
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
            return self._new_scheduler(self._choose_loop(), sizes)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_detokenizers": {}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({"_detokenizers": {}} | state)

    def _sampling(self, ends: Collection[int], *cuts: Any, **options: Any) -> Sampling:
        vocabulary = arguments.logit_count(self._model)
        return checked_sampling(*cuts, **options, vocabulary=vocabulary, tokenizer=self._tokenizer, stop=ends)

    def _detokenizer(self, keep: tuple[str, ...] = ()) -> Detokenizer:
        if self._tokenizer is None:
            raise ThinbitError("stop: needs a tokenizer. Build the Generator as Generator(model, tokenizer).")
        if keep not in self._detokenizers:
            self._detokenizers[keep] = Detokenizer(self._tokenizer, keep)
        return self._detokenizers[keep]
