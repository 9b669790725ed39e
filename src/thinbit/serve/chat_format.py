"""One model's side of a chat: how OpenAI's messages and tools go into its template."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from thinbit.io.data.chat import token_ids
from thinbit.llm.prompts import chat_ids, shows_tools
from thinbit.llm.replies import ReplyFormat, open_reasoning
from thinbit.llm.text import special_tokens
from thinbit.serve.protocol import ChatRequest, Message

TOOLS_PROMPT = """You can call these functions:
<tools>
{}
</tools>
To call one, answer with <tool_call>{{"name": "its name", "arguments": {{...}}}}</tool_call>"""
MISTRAL_ID_LENGTH = 9


class ChatFormat:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        source = str(getattr(tokenizer, "chat_template", ""))
        self.replies = ReplyFormat(tokenizer)
        self._is_harmony = "<|channel|>" in source
        self._is_mistral = "[TOOL_CALLS]" in special_tokens(tokenizer).values() or "[TOOL_CALLS]" in source
        self._knows_developer = "developer" in source
        self.shows_tools = shows_tools(tokenizer)

    def prompt(self, request: ChatRequest, *, only_json: bool) -> list[int]:
        """A schema holds from the first token, so `only_json` starts the answer behind any reasoning."""
        arguments: dict[str, Any] = {"enable_thinking": False} if only_json else {}
        if request.reasoning_effort == "none":
            arguments["enable_thinking"] = False
        elif request.reasoning_effort:
            arguments["reasoning_effort"] = request.reasoning_effort
        if request.continue_final_message:
            arguments["continue_final_message"] = True
        messages = list(map(self._message, request.messages))
        tools = [tool.model_dump() for tool in request.tools if request.tool_choice != "none"]
        if not self.shows_tools:
            messages = _with_tools_as_text(messages, tools)
        elif tools:
            arguments["tools"] = tools
        ids = chat_ids(self._tokenizer, messages, arguments | request.chat_template_kwargs)
        if only_json and (closing := open_reasoning(self.replies.tail(ids))):
            return ids + token_ids(self._tokenizer, f"\n{closing}\n\n")
        if only_json and self._is_harmony:
            return ids + token_ids(self._tokenizer, "<|channel|>final<|message|>")
        return ids

    def _message(self, message: Message) -> dict[str, Any]:
        """As templates take it: with a call's arguments as a dict, and no field that is not set."""
        role = "system" if message.role == "developer" and not self._knows_developer else message.role
        fields: dict[str, Any] = {"role": role, "content": message.content}
        if message.name:
            fields["name"] = message.name
        if reasoning := message.reasoning_content or message.reasoning:
            fields["thinking" if self._is_harmony else "reasoning_content"] = reasoning
        if message.tool_call_id:
            fields["tool_call_id"] = self._call_id(message.tool_call_id)
        if message.tool_calls:
            fields["tool_calls"] = [
                {
                    "id": self._call_id(call.id),
                    "type": "function",
                    "function": {"name": call.function.name, "arguments": _as_dict(call.function.arguments)},
                }
                for call in message.tool_calls
            ]
        return fields

    def _call_id(self, given: str) -> str:
        """Mistral's templates take only nine letters and digits."""
        if not self._is_mistral:
            return given
        return re.sub(r"[^a-zA-Z0-9]", "", given)[-MISTRAL_ID_LENGTH:].zfill(MISTRAL_ID_LENGTH)


def _as_dict(arguments: str | dict[str, Any]) -> object:
    try:
        return json.loads(arguments or "{}") if isinstance(arguments, str) else arguments
    except ValueError:
        return arguments


def _with_tools_as_text(messages: list[dict[str, Any]], tools: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """For a template that knows no tools: they, their calls and the results are written out in Hermes' form."""
    plain: list[dict[str, Any]] = []
    for message in messages:
        calls = [json.dumps(call["function"], ensure_ascii=False) for call in message.pop("tool_calls", ())]
        texts = [message["content"], *(f"<tool_call>{call}</tool_call>" for call in calls)]
        message["content"] = "\n".join(filter(None, texts))
        if message["role"] != "tool":
            plain.append(message)
            continue
        result = f"<tool_response>{message['content']}</tool_response>"
        if plain and plain[-1]["role"] == "user":  # many templates want the roles to alternate
            plain[-1]["content"] += f"\n{result}"
        else:
            plain.append({"role": "user", "content": result})
    if tools:
        listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
        plain[0]["content"] = f"{TOOLS_PROMPT.format(listed)}\n\n{plain[0]['content']}"
    return plain
