"""The forms in which a user may give token ids or chats, and giving the result back in the same form."""

import inspect
import numbers
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from thinbit.errors import ThinbitError, refusing, suggestion
from thinbit.io.data.chat import apply_template, has_template

Ids = Tensor | Sequence[int] | Sequence[Sequence[int]] | Sequence[Tensor]
FORMS = "Give a tensor of token ids, a list of them, or a list of such prompts."
NOT_FROM_A_PROCESSOR = {"position_ids", "inputs_embeds", "labels", "logits_to_keep", "per_layer_inputs"}
Chat = str | Sequence[Mapping[str, Any]]
"""A string is one message from the user."""
COMMON_TEMPLATE_ARGUMENTS = {"tools", "documents", "enable_thinking", "reasoning_effort", "continue_final_message"}
NOT_TEMPLATE_ARGUMENTS = {
    *("self", "conversation", "conversations", "messages", "tokenizer", "chat_template", "tokenize", "padding"),
    *("truncation", "max_length", "return_tensors", "return_dict", "return_assistant_tokens_mask", "tokenizer_kwargs"),
}
"""These would change what `apply_chat_template` runs or returns."""
PROBE_TOOL = {
    "type": "function",
    "function": {
        "name": "probe",
        "description": "Is this shown?",
        "parameters": {"type": "object", "properties": {"x": {"type": "string", "description": "x"}}, "required": []},
    },
}


def context_length(model: Any) -> int | None:
    config = model.config.get_text_config()
    length = getattr(config, "max_position_embeddings", None) or getattr(config, "max_seq_len", None)
    if not isinstance(length, int) or length <= 0:
        return None
    # Configs often give the length that the model had before its RoPE was stretched.
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") in ("linear", "dynamic", "yarn"):
        return max(length, int((rope.get("factor") or 1) * (rope.get("original_max_position_embeddings") or length)))
    return length


def read_prompts(ids: Ids, mask: Tensor | None, vocabulary: int) -> list[list[int]]:
    """Each prompt's ids, without padding."""
    if not isinstance(ids, Tensor | list | tuple) or (isinstance(ids, Tensor) and ids.dim() not in (1, 2)):
        got = f"a tensor of shape {tuple(ids.shape)}" if isinstance(ids, Tensor) else type(ids).__name__
        raise ThinbitError(f"ids: got {got}. {FORMS}")
    prompts = [row.tolist() if isinstance(row, Tensor) else row for row in _rows(ids)]
    if mask is not None:
        if not (isinstance(ids, Tensor) and isinstance(mask, Tensor) and mask.shape == ids.shape):
            raise ThinbitError("attention_mask: it and the ids must be tensors of one shape. Lists need no padding.")
        prompts = [row[kept.to(row.device) != 0].tolist() for row, kept in zip(_rows(ids), _rows(mask), strict=True)]
    if not prompts:
        raise ThinbitError("ids: the batch is empty. Give at least one prompt.")
    for index, prompt in enumerate(prompts):
        name = "the prompt" if len(prompts) == 1 else f"prompt {index}"
        if not isinstance(prompt, list | tuple) or not all(map(is_integer, prompt)):
            raise ThinbitError(f"ids: {name} is not a list of integers. {FORMS}")
        if not prompt:
            raise ThinbitError(f"ids: {name} is empty. Give at least one token, such as the model's start token.")
        if outside := [token for token in prompt if not 0 <= token < vocabulary]:
            raise ThinbitError(
                f"ids: {name} holds the token id {outside[0]}, which is out of range: the model's go from 0 to "
                f"{vocabulary - 1}. Check that the tokenizer is its own."
            )
    return [list(map(int, prompt)) for prompt in prompts]


def read_inputs(model: Any, inputs: dict[str, Any], prompts: list[list[int]], mask: Tensor | None) -> dict[str, Any]:
    """A processor's further outputs, on the model's device. Empty if they only say that every token is text."""
    inputs = {name: value for name, value in inputs.items() if value is not None}
    if not inputs:
        return {}
    multimodal = model.config.get_text_config() is not model.config
    known = inspect.signature(model.forward).parameters.keys() - NOT_FROM_A_PROCESSOR if multimodal else set()
    for name, value in inputs.items():
        if name not in known or not isinstance(value, Tensor):
            raise TypeError(f"generate() got an unexpected keyword argument '{name}'")
    if all(name.endswith("token_type_ids") and not tensor.any() for name, tensor in inputs.items()):
        return {}
    if len(prompts) > 1 or (mask is not None and not mask.all()):
        raise ThinbitError(f"{min(inputs)}: goes with one prompt, without padding. Call generate for each prompt.")
    return {name: x.to(model.device, model.dtype if x.is_floating_point() else None) for name, x in inputs.items()}


def read_chats(
    tokenizer: Any, messages: Chat | Sequence[Chat], arguments: Mapping[str, Any]
) -> tuple[list[list[int]], bool]:
    """Each chat's ids, and whether `messages` is a batch. `arguments` are the template's, with any `tools`."""
    if tokenizer is None:
        raise ThinbitError("chat: needs a tokenizer. Build the Generator as Generator(model, tokenizer).")
    if not has_template(tokenizer):
        raise ThinbitError("chat: the tokenizer has no chat template. Tokenize the text, and call generate.")
    if not isinstance(messages, str | list | tuple) or (not messages and messages != ""):
        raise ThinbitError(f"messages: got {messages!r:.40}. Give a string, a list of messages, or a list of chats.")
    if arguments.get("tools") and not shows_tools(tokenizer):
        raise ThinbitError("tools: the model's chat template ignores them. Describe them in a system message.")
    is_batch = not isinstance(messages, str) and not any(isinstance(each, Mapping) for each in messages)
    chats: Any = messages if is_batch else [messages]
    return [chat_ids(tokenizer, chat, arguments) for chat in chats], is_batch


def chat_ids(tokenizer: Any, chat: Chat, arguments: Mapping[str, Any]) -> list[int]:
    """One chat through the template, up to where the model's answer starts."""
    for name in sorted(arguments.keys() & NOT_TEMPLATE_ARGUMENTS):
        raise ThinbitError(f"chat_template_kwargs: '{name}' is no variable of a template. Leave it out.")
    messages = [{"role": "user", "content": chat}] if isinstance(chat, str) else chat
    advice = "Give a string, or dicts with 'role' and 'content'."
    if not isinstance(messages, list | tuple) or not all(isinstance(each, Mapping) for each in messages):
        raise ThinbitError(f"messages: {chat!r:.60} is not a chat. {advice}")
    options = {"add_generation_prompt": not arguments.get("continue_final_message"), **arguments}
    with refusing("messages: the chat template fails", advice):
        return list(apply_template(tokenizer, messages, return_dict=True, **options)["input_ids"])


def split_template_arguments(
    tokenizer: Any, options: Mapping[str, Any], others: Collection[str]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The template's arguments among `chat`'s options, and the rest, which `others` and any misspelt name stay in."""
    rest = dict(options)
    arguments = dict(rest.pop("chat_template_kwargs", None) or {})
    for name in (rest.keys() & _template_words(tokenizer)) - set(others):
        if (value := rest.pop(name)) is not None:
            arguments[name] = value
    return arguments, rest


def check_template_arguments(tokenizer: Any, names: Collection[str]) -> None:
    """A template ignores a name that it does not use, such as a misspelt one."""
    words = _template_words(tokenizer)
    for name in sorted(set(names) - words):
        advice = suggestion(name, words) or " Leave it out."
        raise ThinbitError(f"`template_arguments`: the chat template has no variable '{name}'.{advice}")


def _template_words(tokenizer: Any) -> set[str]:
    source = getattr(tokenizer, "chat_template", "")
    text = " ".join(source.values()) if isinstance(source, Mapping) else str(source)
    return set(re.findall(r"\w+", text)) | COMMON_TEMPLATE_ARGUMENTS


def shows_tools(tokenizer: Any) -> bool:
    """Whether the chat template tells the model about tools."""
    try:
        return chat_ids(tokenizer, "Hi", {"tools": [PROBE_TOOL]}) != chat_ids(tokenizer, "Hi", {})
    except ThinbitError:
        return True  # it reads them, and wants more than this probe has


def extended(ids: Ids, new: Sequence[list[int]], padding: int) -> Any:
    """The prompts as they were given, each with its new tokens. Only a matrix needs `padding`."""
    if isinstance(ids, Tensor) and ids.dim() == 2:
        width = max(map(len, new))
        return _longer(ids, [tokens + [padding] * (width - len(tokens)) for tokens in new])
    rows = [
        _longer(row, tokens) if isinstance(row, Tensor) else [*row, *tokens]
        for row, tokens in zip(_rows(ids), new, strict=True)
    ]
    return rows[0] if is_one_prompt(ids) else rows


def is_integer(value: object) -> bool:
    return type(value) is int or (isinstance(value, numbers.Integral) and not isinstance(value, bool))


def _longer(ids: Tensor, more: Sequence[object]) -> Tensor:
    return torch.cat((ids.long(), torch.tensor(more, dtype=torch.long, device=ids.device)), -1)


def is_one_prompt(ids: Ids) -> bool:
    return ids.dim() == 1 if isinstance(ids, Tensor) else not ids or not isinstance(ids[0], Tensor | list | tuple)


def _rows(ids: Ids) -> list[Any]:
    return [ids] if is_one_prompt(ids) else list(ids)
