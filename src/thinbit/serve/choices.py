"""One choice of a response: the scheduler's tokens as text, log-probabilities and a finish reason, in OpenAI's form."""

import secrets
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

from thinbit.llm.logprobs import Logprobs
from thinbit.llm.replies import Reply, ReplyParser
from thinbit.llm.request import Output, Request
from thinbit.llm.text import Detokenizer, TextStream
from thinbit.serve.engine import failure

LOWEST_LOGPROB = -9999.0
"""JSON has no infinity."""
Json = dict[str, Any]
BytesOf = Callable[[int], bytes]


class Choice(ABC):
    """`take` adds to it. `whole` or `delta` gives what it has gained since the last such call."""

    def __init__(self, index: int, request: Request, stream: TextStream, bytes_of: BytesOf) -> None:
        self.index, self.request, self._stream, self._bytes_of = index, request, stream, bytes_of
        self.finish: str | None = None
        self.tokens = self.cached_tokens = 0

    def take(self, output: Output) -> None:
        if output.finish == "error":
            raise failure(output.error)
        end_token = output.finish == "stop"
        text = self._stream.add(output.tokens[: len(output.tokens) - end_token])
        count = self._stream.tokens - self.tokens if self._stream.stopped else len(output.tokens)
        end_token &= not self._stream.stopped
        if output.finish:
            text += self._stream.finish()
        self.finish = "stop" if self._stream.stopped else output.finish
        self.tokens += count
        self.cached_tokens = max(self.cached_tokens, output.cached_tokens)
        self._add(text, (output.logprobs or [])[:count], output, end_token=end_token)

    @abstractmethod
    def _add(self, text: str, logprobs: Sequence[Logprobs], output: Output, *, end_token: bool) -> None: ...

    @abstractmethod
    def whole(self) -> Json: ...

    @abstractmethod
    def deltas(self) -> list[Json]: ...

    def _token_text(self, token: int) -> str:
        spelt = self._bytes_of(token)
        try:
            return spelt.decode() or f"token_id:{token}"
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelt)


class TextChoice(Choice):
    def __init__(
        self,
        index: int,
        request: Request,
        detokenizer: Detokenizer,
        stop: Sequence[str],
        echo: str | None,
        offsets: Sequence[int] = (),
    ) -> None:
        """`echo` is the prompt's text, if the choice starts with it, and `offsets` are its tokens', if known."""
        super().__init__(index, request, detokenizer.stream(stop, after=request.prompt), detokenizer.bytes_of)
        self._shows, self._echo, self._offsets = detokenizer.shows, echo, offsets
        self._texts: list[str] = []
        self._offset = 0
        self._logprobs = self._no_logprobs()

    def _add(self, text: str, logprobs: Sequence[Logprobs], output: Output, *, end_token: bool) -> None:
        if self._echo is not None:
            if self._logprobs is not None:
                self._add_prompt(self._echo, output.prompt_logprobs or [])
            text, self._echo = self._echo + text, None
        self._texts.append(text)
        for each in logprobs:
            self._add_token(each.token, each)

    def _add_prompt(self, text: str, logprobs: Sequence[Logprobs]) -> None:
        first = next(filter(self._shows, self.request.prompt), None)
        added_space = first is not None and self._bytes_of(first).startswith(b" ") and not text.startswith(" ")
        self._offset = -added_space
        for place, (token, each) in enumerate(zip(self.request.prompt, [None, *logprobs], strict=True)):
            if self._offsets:
                self._offset = self._offsets[place]
            self._add_token(token, each)
        self._offset = len(text)

    def _add_token(self, token: int, logprobs: Logprobs | None) -> None:
        assert self._logprobs is not None
        top: dict[str, float] | None = None
        if logprobs is not None:
            top = {}
            for each, value in (*logprobs.top.items(), (token, logprobs.logprob)):
                top.setdefault(self._token_text(each), max(LOWEST_LOGPROB, value))  # two tokens may spell one text
        self._logprobs["tokens"].append(self._token_text(token))
        self._logprobs["token_logprobs"].append(None if logprobs is None else max(LOWEST_LOGPROB, logprobs.logprob))
        self._logprobs["top_logprobs"].append(top)
        self._logprobs["text_offset"].append(max(0, self._offset))
        if self._shows(token):
            self._offset += sum(byte & 0xC0 != 0x80 for byte in self._bytes_of(token))  # the first bytes of characters

    def _no_logprobs(self) -> dict[str, list[object]] | None:
        asked = self.request.sampling.logprobs is not None
        return {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []} if asked else None

    def whole(self) -> Json:
        text, logprobs = "".join(self._texts), self._logprobs
        self._texts, self._logprobs = [], self._no_logprobs()
        return {"index": self.index, "text": text, "logprobs": logprobs, "finish_reason": self.finish}

    def deltas(self) -> list[Json]:
        return [self.whole()] if self.finish or any(self._texts) else []


class ChatChoice(Choice):
    def __init__(
        self,
        index: int,
        request: Request,
        detokenizer: Detokenizer,
        stop: Sequence[str],
        parser: ReplyParser,
        *,
        one_call: bool,
    ) -> None:
        super().__init__(index, request, detokenizer.stream(stop), detokenizer.bytes_of)
        self._parser, self._one_call = parser, one_call
        self._replies: list[Reply] = []
        self._logprobs: list[Json] = []
        self._calls = self._calls_given = 0
        self._begun = False

    def _add(self, text: str, logprobs: Sequence[Logprobs], output: Output, *, end_token: bool) -> None:
        reply = self._parser.add(text, last=self.finish is not None)
        if self._one_call and reply.calls:
            reply, self.finish = Reply(reply.content, reply.reasoning, reply.calls[:1]), "stop"
        self._replies.append(reply)
        self._calls += len(reply.calls)
        if self._calls and self.finish == "stop":
            self.finish = "tool_calls"
        for each in logprobs[: len(logprobs) - end_token]:
            top = [self._token(token, value) for token, value in each.top.items()]
            self._logprobs.append(self._token(each.token, each.logprob) | {"top_logprobs": top})

    def _token(self, token: int, logprob: float) -> Json:
        spelt = list(self._bytes_of(token))
        return {"token": self._token_text(token), "logprob": max(LOWEST_LOGPROB, logprob), "bytes": spelt}

    def _take_message(self) -> Json:
        """Only the fields that hold something."""
        replies, self._replies = self._replies, []
        reasoning = "".join(reply.reasoning for reply in replies)
        fields = {
            "content": "".join(reply.content for reply in replies),
            "reasoning_content": reasoning,  # clients know it by one name or the other
            "reasoning": reasoning,
            "tool_calls": [
                {"id": f"call_{secrets.token_hex(12)}", "type": "function", "function": call._asdict()}
                for reply in replies
                for call in reply.calls
            ],
        }
        return {name: value for name, value in fields.items() if value}

    def _take_logprobs(self) -> Json | None:
        logprobs, self._logprobs = self._logprobs, []
        return None if self.request.sampling.logprobs is None else {"content": logprobs, "refusal": None}

    def whole(self) -> Json:
        message = {"role": "assistant", "content": None if self._calls else "", "refusal": None} | self._take_message()
        logprobs = self._take_logprobs()
        return {"index": self.index, "message": message, "logprobs": logprobs, "finish_reason": self.finish}

    def deltas(self) -> list[Json]:
        deltas = [] if self._begun else [self._delta({"role": "assistant", "content": ""})]
        self._begun = True
        message = self._take_message()
        for call in message.get("tool_calls", ()):
            call["index"] = self._calls_given
            self._calls_given += 1
        if message or (self.finish and self._logprobs):
            deltas.append(self._delta(message) | {"logprobs": self._take_logprobs()})
        if self.finish:
            deltas.append(self._delta({}) | {"finish_reason": self.finish})
        return deltas

    def _delta(self, message: Json) -> Json:
        return {"index": self.index, "delta": message, "logprobs": None, "finish_reason": None}
