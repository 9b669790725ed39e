"""From an OpenAI request to the scheduler's: the prompts' tokens, their limits, and the sampling options."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from thinbit.errors import ThinbitError
from thinbit.io.data.chat import has_template
from thinbit.llm.arguments import special_stops
from thinbit.llm.generator import Generator
from thinbit.llm.request import Request
from thinbit.llm.text import Detokenizer
from thinbit.llm.tool_calls import Tools, calls_schema
from thinbit.serve.chat_format import ChatFormat
from thinbit.serve.choices import ChatChoice, Choice, TextChoice
from thinbit.serve.protocol import ApiError, ChatRequest, Common, CompletionRequest, Tool

COMPLETION_TOKENS = 16
"""OpenAI's default. A chat's answer may fill the context."""
CHARACTERS_A_TOKEN = 8
"""More than most text has."""
NO_CHAT = "The model has no chat template, so only /v1/completions can run it."
NO_TOOLS = "The chat template knows no tools, so a request's tools are described in front of its first message."


class ServedModel:
    """Its methods may run in several threads at once."""

    def __init__(self, generator: Generator, tokenizer: Any, max_length: int, max_prompt_tokens: int | None) -> None:
        self._generator, self._tokenizer = generator, tokenizer
        self.max_length = max_length
        self._max_prompt = min(max_length, max_prompt_tokens or max_length)
        self._detokenizer = Detokenizer(tokenizer)
        self._chat = ChatFormat(tokenizer) if has_template(tokenizer) else None
        self._end_tokens = list(generator.request([0], 1).stop_tokens)
        self.notes = [NO_CHAT] if self._chat is None else [] if self._chat.shows_tools else [NO_TOOLS]
        try:
            generator.request([0], 1, json_schema={})  # indexes the vocabulary, which would stall every stream later
        except ThinbitError as error:
            self.notes.append(f"A response_format or a forced tool call will be refused. {error}")

    def complete(self, fields: CompletionRequest) -> list[Choice]:
        if (fields.best_of or fields.n) != fields.n:
            raise ApiError(400, "best_of: is not supported. Ask for n choices with logprobs.", param="best_of")
        options: dict[str, Any] = {"json_schema": fields.response_format.constraint(), "logprobs": fields.logprobs}
        options["prompt_logprobs"] = fields.logprobs if fields.echo else None
        names = {"ids": "prompt", "json_schema": "response_format"}
        choices: list[Choice] = []
        for prompt in fields.prompts:
            ids = self._tokenize(prompt, fields.add_special_tokens) if isinstance(prompt, str) else prompt
            count = self._new_tokens(ids, fields.max_tokens, COMPLETION_TOKENS, "prompt")
            offsets = self._offsets(prompt, fields) if isinstance(prompt, str) else []
            for request in self._requests(fields, ids, count, options, names):
                echo = None if not fields.echo else prompt if isinstance(prompt, str) else self._detokenizer.text(ids)
                choices.append(TextChoice(len(choices), request, self._detokenizer, fields.stop, echo, offsets))
        return choices

    def chat(self, fields: ChatRequest) -> list[Choice]:
        if self._chat is None:
            raise ApiError(400, NO_CHAT, param="messages")
        if fields.top_logprobs and not fields.logprobs:
            raise ApiError(400, "top_logprobs: needs logprobs set to true.", param="top_logprobs")
        tools, schema = _tools(fields), fields.response_format.constraint()
        forced = fields.tool_choice not in ("none", "auto")
        if tools and (forced or schema is not None):
            schema = calls_schema(tools, None if forced else schema)
        only_json = schema is not None
        self._check_size("\n".join(message.content for message in fields.messages), "messages")
        if tools:
            self._check_size(json.dumps([tool.model_dump() for tool in fields.tools], ensure_ascii=False), "tools")
        with _refused({}):
            ids = self._chat.prompt(fields, only_json=only_json)
        count = self._new_tokens(ids, fields.max_completion_tokens or fields.max_tokens, self.max_length, "messages")
        options = {"json_schema": schema, "logprobs": fields.top_logprobs if fields.logprobs else None}
        names = {"ids": "messages", "json_schema": "tools" if forced else "response_format"}
        return [
            ChatChoice(
                index,
                request,
                self._chat.replies.detokenizer,
                fields.stop,
                self._chat.replies.parser(ids, tools, only_json=only_json),
                one_call=not fields.parallel_tool_calls,
            )
            for index, request in enumerate(self._requests(fields, ids, count, options, names))
        ]

    def _tokenize(self, text: str, add_special_tokens: bool) -> list[int]:
        self._check_size(text, "prompt")
        return list(self._tokenizer(text, add_special_tokens=add_special_tokens, verbose=False)["input_ids"])

    def _offsets(self, text: str, fields: CompletionRequest) -> list[int]:
        """Where the echoed tokens start. Their own text cannot tell: special ones may be typed or added."""
        if not fields.echo or fields.logprobs is None or not getattr(self._tokenizer, "is_fast", False):
            return []
        encoded = self._tokenizer(
            text, add_special_tokens=fields.add_special_tokens, return_offsets_mapping=True, verbose=False
        )
        offsets, reached = [], 0
        for start, end in encoded["offset_mapping"]:  # a span may lack its first space, and an added token has none
            offsets.append(min(start, reached) if end > start else reached)
            reached = max(reached, end)
        return offsets

    def _check_size(self, text: str, param: str) -> None:
        """Megabytes take seconds to tokenize, and the start of a text is enough to tell that it is far too long."""
        length = CHARACTERS_A_TOKEN * self._max_prompt
        while length < len(text):
            if len(self._tokenizer(text[:length], verbose=False)["input_ids"]) > 1.25 * self._max_prompt:
                raise self._too_long(f"{len(text):,} characters", param)
            length *= 2

    def _too_long(self, size: str, param: str) -> ApiError:
        message = f"{param}: has {size}, but this server takes at most {self._max_prompt:,} tokens. Shorten it."
        return ApiError(400, message, param=param, code="context_length_exceeded")

    def _new_tokens(self, ids: Sequence[int], asked: int | None, default: int, param: str) -> int:
        if len(ids) > self._max_prompt:
            raise self._too_long(f"{len(ids):,} tokens", param)
        room = self.max_length - len(ids)
        count = max(1, min(default, room)) if asked is None else asked
        if count > room:
            message = (
                f"This model's maximum context length is {self.max_length} tokens, but the prompt has {len(ids)} and "
                f"max_tokens is {count}. Shorten the prompt, or lower max_tokens."
            )
            raise ApiError(400, message, param=param, code="context_length_exceeded")
        return count

    def _requests(
        self, fields: Common, ids: list[int], count: int, options: dict[str, Any], names: dict[str, str]
    ) -> list[Request]:
        """One for each of the `n` choices."""
        ends = [*fields.stop_token_ids, *special_stops(self._tokenizer, fields.stop)]
        if fields.ignore_eos and not ends and options["json_schema"] is not None:
            message = f"ignore_eos: leaves no token to end the JSON of {names['json_schema']}. Drop one of them."
            raise ApiError(400, message, param="ignore_eos")
        options = options | {
            "stop_tokens": [*ends, *(() if fields.ignore_eos else self._end_tokens)],
            "repetition_penalty": fields.repetition_penalty,
            "presence_penalty": fields.presence_penalty,
            "frequency_penalty": fields.frequency_penalty,
            "logit_bias": {int(token): bias for token, bias in fields.logit_bias.items()} or None,
        }
        if fields.temperature > 0 and fields.top_p > 0:
            options |= {"temperature": fields.temperature, "top_p": fields.top_p}
            options |= {"top_k": max(0, fields.top_k), "min_p": fields.min_p}
        seed = None if fields.seed is None else fields.seed % 2**64
        with _refused(names | {"stop_tokens": "stop_token_ids"}):
            request = self._generator.request(ids, count, seed=seed, **options)
        return [replace(request, row=row) for row in range(fields.n)]


def _tools(fields: ChatRequest) -> Tools:
    """Those that the answer may call."""
    tools = {tool.function.name: tool.function.parameters for tool in fields.tools}
    if len(tools) < len(fields.tools):
        raise ApiError(400, "tools: two have the same name. Rename one.", param="tools")
    if fields.tool_choice == "required" and not tools:
        raise ApiError(400, "tool_choice: requires a call, but the request has no tools.", param="tool_choice")
    if not isinstance(fields.tool_choice, Tool):
        return {} if fields.tool_choice == "none" else tools
    name = fields.tool_choice.function.name
    if name not in tools:
        raise ApiError(400, f"tool_choice: names '{name}', which is not among the tools.", param="tool_choice")
    return {name: tools[name]}


@contextmanager
def _refused(names: dict[str, str]) -> Iterator[None]:
    """A refusal starts with the argument that it is about. `names` has the fields that are called otherwise."""
    try:
        yield
    except ThinbitError as error:
        subject, _, rest = str(error).partition(": ")
        if not subject.isidentifier():
            raise ApiError(400, str(error)) from None
        param = names.get(subject, subject)
        raise ApiError(400, f"{param}: {rest}", param=param) from None
