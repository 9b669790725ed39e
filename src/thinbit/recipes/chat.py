"""A conversation with a language model. The earlier turns stay in its KV cache."""

import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from thinbit.errors import ThinbitError
from thinbit.io.data.chat import has_template
from thinbit.llm.arguments import special_stops
from thinbit.llm.generator import told_by_notes
from thinbit.llm.prompts import chat_ids, check_template_arguments
from thinbit.llm.replies import Reply, ReplyFormat
from thinbit.llm.text import checked_stop
from thinbit.recipes.generate import check_system, check_text, open_generator

ANSWER_ROOM = 1024
"""Old turns are left out until this many new tokens fit, or a quarter of the context if that is less."""


class Conversation:
    """`sampling` goes to `Generator.request`.

    Attributes:
        remarks: About the last answer, or at first about the model.
    """

    def __init__(
        self,
        model: str,
        *,
        system: str | None = None,
        template_arguments: Mapping[str, Any] | None = None,
        max_new_tokens: int | None = None,
        stop: list[str] | None = None,
        base: str | None = None,
        draft: str | None = None,
        kv_cache: str = "float",
        device: str | None = None,
        dtype: str | None = None,
        **sampling: Any,
    ) -> None:
        self._arguments, self._sampling = template_arguments or {}, sampling
        self._most, self._stop = max_new_tokens, checked_stop(stop)
        if system is not None:
            check_text("system", system)
        with told_by_notes():
            opened, self._generator = open_generator(model, base, draft, kv_cache, device, dtype)
            self._tokenizer = opened.tokenizer
            if not has_template(self._tokenizer):
                raise ThinbitError(f"{model}: has no chat template. `thinbit generate` continues a text with it.")
            check_template_arguments(self._tokenizer, self._arguments)
            check_system(opened, system)
            self._system = [{"role": "system", "content": system}] if system else []
            self._turns: list[dict[str, str]] = []
            checked = self._generator.request(self._ids([{"role": "user", "content": "Hi"}]), 0, **sampling)
            self._sampling["stop_tokens"] = [*checked.stop_tokens, *special_stops(self._tokenizer, self._stop)]
            self._scheduler = self._generator.scheduler(max_running=1)
        self._scheduler.warm_up()
        self._format = ReplyFormat(self._tokenizer)
        self.remarks = list(dict.fromkeys([*opened.notes, *self._generator.notes]))

    @property
    def messages(self) -> list[dict[str, str]]:
        return self._system + self._turns

    def clear(self) -> None:
        self._turns = []

    def answer(self, text: str, interrupted: Callable[[], bool] = lambda: False) -> Iterator[Reply]:
        """The answer in pieces. One that is `interrupted` is kept as far as it came."""
        check_text("message", text)
        question = {"role": "user", "content": text}
        ids, dropped = self._fitting([*self._turns, question])
        room = self._scheduler.max_length - len(ids)
        request = self._generator.request(ids, min(self._most or room, room), **self._sampling)
        stream, parser = self._format.detokenizer.stream(self._stop), self._format.parser(ids, {})
        content, count, finish, start = "", 0, None, time.perf_counter()
        self._scheduler.add(request)
        try:
            while not (finish or stream.stopped or interrupted()):
                for output in self._scheduler.step():
                    if output.error is not None:
                        raise output.error
                    count, finish = count + len(output.tokens), output.finish
                    shown = output.tokens[:-1] if finish == "stop" else output.tokens
                    yield (reply := parser.add(stream.add(shown), last=False))
                    content += reply.content
        finally:
            self._scheduler.cancel(request)
        yield (reply := parser.add(stream.finish(), last=True))
        self._turns += [question, {"role": "assistant", "content": content + reply.content}]
        self.remarks = [f"{count} tokens, {count / (time.perf_counter() - start):.1f} tokens/s"]
        limit = "--max-new-tokens" if self._most and self._most < room else "the end of the context"
        self.remarks += [f"The answer was cut at {limit}."] * (finish == "length" and not stream.stopped)
        self.remarks += [f"The first {dropped} messages no longer fit the context, and were left out."] * bool(dropped)

    def _ids(self, turns: list[dict[str, str]]) -> list[int]:
        return chat_ids(self._tokenizer, self._system + turns, self._arguments)

    def _fitting(self, turns: list[dict[str, str]]) -> tuple[list[int], int]:
        """The prompt, and how many of the first turns it leaves out."""
        context = self._scheduler.max_length
        room = min(self._most or ANSWER_ROOM, ANSWER_ROOM, context // 4)
        for dropped in range(0, len(turns), 2):
            if len(ids := self._ids(turns[dropped:])) + room <= context:
                break
        if len(ids) >= context:
            raise ThinbitError(f"the message makes {len(ids)} tokens, and the context holds {context}. Shorten it.")
        return ids, dropped
