"""Splits a chat model's text, as it comes, into reasoning, content and tool calls."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, Protocol

from thinbit.llm.text import Detokenizer, special_tokens, start_of_unfinished
from thinbit.llm.tool_calls import CALL_TAGS, MISTRAL_TAGS, ToolCall, Tools, call_of, parse_calls, untagged_starts

REASONING_TAGS = {"<think>": "</think>", "[THINK]": "[/THINK]", "<seed:think>": "</seed:think>"}
TAGS = {*REASONING_TAGS, *REASONING_TAGS.values(), *CALL_TAGS, *CALL_TAGS.values(), *MISTRAL_TAGS}
"""The detokenizer must keep these, where they are special tokens."""
REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
AS_CALL = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
HARMONY = {
    "start_anchor": "<|start|>assistant",
    "fields": {
        "thinking": {"open": "<|channel|>analysis<|message|>", "close": "<|end|>", "content": "text"},
        "content": {
            "open": ["<|channel|>final<|message|>", "<|channel|>commentary<|message|>"],
            "close": ["<|end|>", "<|return|>"],
            "content": "text",
        },
        "tool_calls": {
            "open_pattern": r"to=functions\.(?P<name>[\w.-]+).*?<\|message\|>",
            "close": ["<|call|>", "<|end|>"],
            "repeats": True,
            "content": "json",
            "transform": AS_CALL,
        },
    },
}
GEMMA_4 = {
    "start_anchor": ["<|turn>model\n", "<tool_response|>"],
    "fields": {
        "thinking": {"open": "<|channel>thought\n", "close": "<channel|>", "content": "text"},
        "content": {"content": "text"},
        "tool_calls": {
            "open_pattern": r"<\|tool_call>call:(?P<name>[\w.-]+)",
            "close": "<tool_call|>",
            "repeats": True,
            "content": "json",
            "content_args": {"unquoted_keys": True, "string_delims": [['<|"|>', '<|"|>']]},
            "transform": AS_CALL,
        },
    },
}
RESPONSE_TEMPLATES: dict[str, dict[str, Any]] = {"<|channel|>": HARMONY, "<|tool_call>": GEMMA_4}
"""For a tokenizer without its own, by a tag of its chat template."""
PROMPT_TAIL = 64
"""Tokens. What a template writes of the answer itself lies within these."""


@dataclass
class Reply:
    """A whole one, or what a piece of text adds to it."""

    content: str = ""
    reasoning: str = ""
    calls: list[ToolCall] = field(default_factory=list)


class ReplyParser(Protocol):
    def add(self, text: str, *, last: bool) -> Reply: ...


class ReplyFormat:
    """How one model writes its replies. Its parsers take the text of its `detokenizer`."""

    def __init__(self, tokenizer: Any) -> None:
        source = str(getattr(tokenizer, "chat_template", ""))
        known = (template for tag, template in RESPONSE_TEMPLATES.items() if tag in source)
        self._tokenizer = tokenizer
        self._template = getattr(tokenizer, "response_template", None) or next(known, None)
        special = set(special_tokens(tokenizer).values()) if self._template else set()
        self._special = re.compile("|".join(map(re.escape, special)))
        self.detokenizer = Detokenizer(tokenizer, keep=special or TAGS)

    def parser(self, prompt: Sequence[int], tools: Tools, *, only_json: bool = False) -> ReplyParser:
        if self._template and not only_json:
            return TemplateParser(self._tokenizer, self._template, self.tail(prompt), tools, self._special)
        return TagParser(self.tail(prompt), tools, only_json=only_json)

    def tail(self, prompt: Sequence[int]) -> str:
        return self.detokenizer.decode(list(prompt[-PROMPT_TAIL:]))


class Part(Enum):
    START = auto()
    REASONING = auto()
    ANSWER_START = auto()
    UNTAGGED_CALL = auto()
    CONTENT = auto()
    CALL = auto()


def open_reasoning(prompt: str) -> str | None:
    """The tag that closes the reasoning, if the chat template has opened it."""
    return next((close for tag, close in REASONING_TAGS.items() if prompt.rstrip().endswith(tag)), None)


class TagParser:
    """For reasoning between tags at the start, and calls in any form of `tool_calls.py`.

    A call is given out once it is whole. One that does not parse stays in the content, with its tags.
    """

    def __init__(self, prompt: str, tools: Tools, *, only_json: bool = False) -> None:
        """With `only_json`, a tag can only be text inside a string."""
        self._tools, self._openings = tools, CALL_TAGS if tools and not only_json else {}
        self._closing = open_reasoning(prompt) or ""
        self._part = Part.REASONING if self._closing else Part.START
        self._text = self._opening = self._gap = ""
        self._searched = 0
        """Of a call's text, up to where no closing tag ends it."""
        self._after_tag = bool(self._closing)
        """White space next to a tag belongs to the tag."""

    def add(self, text: str, *, last: bool) -> Reply:
        self._text += text
        reply = Reply()
        while self._advance(reply, last):
            pass
        return reply

    def _advance(self, reply: Reply, last: bool) -> bool:
        """Whether another part has begun."""
        if self._after_tag:
            self._text = self._text.lstrip()
            self._after_tag = not self._text
        before = self._part
        match self._part:
            case Part.START:
                self._start(last)
            case Part.REASONING:
                text, closed = self._take_until([self._closing], last)
                reply.reasoning += text.rstrip() if closed else text
                if closed:
                    self._part, self._after_tag = Part.ANSWER_START, True
            case Part.ANSWER_START:
                start = self._starts_with(untagged_starts(self._tools) if self._tools else (), last)
                if start is not None:
                    self._part = Part.UNTAGGED_CALL if start else Part.CONTENT
            case Part.UNTAGGED_CALL if last:
                self._untagged_call(reply)
            case Part.CONTENT:
                text, self._opening = self._take_until(self._openings, last)
                reply.content += text.rstrip() if self._opening else text
                if self._opening:
                    self._part, self._searched, self._gap = Part.CALL, 0, text[len(text.rstrip()) :]
            case Part.CALL:
                self._call(reply, last)
        return self._part != before

    def _start(self, last: bool) -> None:
        tag = self._starts_with(REASONING_TAGS, last)
        if tag:
            self._text = self._text.lstrip().removeprefix(tag)
            self._part, self._closing, self._after_tag = Part.REASONING, REASONING_TAGS[tag], True
        elif tag is not None:
            self._part = Part.ANSWER_START

    def _starts_with(self, markers: Collection[str], last: bool) -> str | None:
        """The marker, or "" if there is none, or None if only more text can tell."""
        text = self._text.lstrip()
        found = next((marker for marker in markers if text.startswith(marker)), "")
        return None if not found and not last and any(marker.startswith(text) for marker in markers) else found

    def _take_until(self, tags: Collection[str], last: bool) -> tuple[str, str]:
        """The text that surely comes before any of the tags, and the tag if it came."""
        if found := [(place, tag) for tag in tags if (place := self._text.find(tag)) >= 0]:
            tag = min(found)[1]
            text, _, self._text = self._text.partition(tag)
            return text, tag
        text = self._text if last or not tags else self._text[: start_of_unfinished(self._text, tags)].rstrip()
        self._text = self._text[len(text) :]
        return text, ""

    def _untagged_call(self, reply: Reply) -> None:
        calls = parse_calls(self._text, self._tools)
        if calls and all(call.name in self._tools for call in calls):
            reply.calls += calls
            self._text = ""
        self._part = Part.CONTENT

    def _call(self, reply: Reply, last: bool) -> None:
        closing = CALL_TAGS[self._opening]
        while (end := self._text.find(closing, self._searched)) >= 0:
            self._searched = end + 1
            if calls := parse_calls(self._text[:end], self._tools):  # else the tag may lie inside an argument
                reply.calls += calls
                self._text = self._text[end if closing == self._opening else end + len(closing) :]
                self._part, self._after_tag = Part.CONTENT, True
                return
        if last:
            self._part = Part.CONTENT
            if calls := parse_calls(self._text, self._tools):
                reply.calls += calls
                self._text = ""
            else:
                reply.content += self._gap + self._opening


class TemplateParser:
    """For a `response_template`, which transformers reads. It takes text with all special tokens."""

    def __init__(
        self, tokenizer: Any, template: Mapping[str, Any], prompt: str, tools: Tools, special: re.Pattern[str]
    ):
        listed = [{"type": "function", "function": {"name": name, "parameters": each}} for name, each in tools.items()]
        self._parser = tokenizer.get_response_parser(template, prefix=prompt, tools=listed or None)
        self._special = special
        self._unparsed = ""
        """The text after the last that was given out."""
        self._call = ""
        self._failed = False

    def add(self, text: str, *, last: bool) -> Reply:
        reply = Reply()
        self._unparsed += text
        if not self._failed:
            try:
                self._read(self._parser.feed(text), reply)
                if last:
                    self._read(self._parser.finalize()[1], reply)
            except (ValueError, KeyError, TypeError):  # a call that does not parse stays in the content
                self._failed = True
        if self._failed:
            reply.content, self._unparsed = reply.content + self._unparsed, ""
        return Reply(self._special.sub("", reply.content), self._special.sub("", reply.reasoning), reply.calls)

    def _read(self, events: Iterable[Mapping[str, Any]], reply: Reply) -> None:
        for event in events:
            kind, name, given = event["type"], event["field"], ""
            if kind == "region_chunk" and name == "tool_calls":
                self._call += event["text"]
            elif kind == "region_close" and name == "tool_calls":
                reply.calls += map(call_of, event["value"] if isinstance(event["value"], list) else [event["value"]])
                given, self._call = self._call, ""
            elif kind == "region_chunk" and name in REASONING_FIELDS:
                reply.reasoning += (given := event["text"])
            elif kind == "region_chunk" and name == "content":
                reply.content += (given := event["text"])
            if given:
                self._unparsed = self._unparsed.partition(given)[2]
