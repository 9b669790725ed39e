import json

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from thinbit.llm.replies import ReplyFormat, TagParser

TOOLS = {"f": {"properties": {"s": {"type": "string"}, "n": {"type": "integer"}}}, "g": {}}
F, G = ("f", {"s": "7", "n": 7}), ("g", {})
ARGUMENTS = '{"s": "7", "n": 7}'
HERMES = f'<tool_call>\n{{"name": "f", "arguments": {ARGUMENTS}}}\n</tool_call>'


def read(new_parser, text):
    """It must not matter how the text is cut."""
    results = []
    for size in (1, 5, len(text)):
        parser = new_parser()
        replies = [parser.add(text[at : at + size], last=at + size >= len(text)) for at in range(0, len(text), size)]
        calls = [(call.name, json.loads(call.arguments)) for reply in replies for call in reply.calls]
        results.append(("".join(r.reasoning for r in replies), "".join(r.content for r in replies), calls))
    assert results[0] == results[1] == results[2]
    return results[0]


@pytest.mark.parametrize(
    "text",
    [
        f'{HERMES}\n<tool_call>\n{{"name": "g"}}\n</tool_call>\n',
        "<tool_call>\n<function=f>\n<parameter=s>\n7\n</parameter>\n<parameter=n>\n7\n</parameter>\n</function>\n"
        "</tool_call>\n<tool_call>\n<function=g>\n</function>\n</tool_call>",
        "<tool_call>f\n<arg_key>s</arg_key><arg_value>7</arg_value><arg_key>n</arg_key><arg_value>7</arg_value>\n"
        "</tool_call><tool_call>g</tool_call>",
        f'{{"name": "f", "parameters": {ARGUMENTS}}}; {{"name": "g", "parameters": {{}}}}',
        f'<|python_tag|>{{"type": "function", "name": "f", "parameters": {ARGUMENTS}}}; {{"name": "g"}}',
        f"<function=f>{ARGUMENTS}</function><function=g>{{}}</function>",
        "[f(s='7', n=7), g()]",
        f'[TOOL_CALLS] [{{"name": "f", "arguments": {ARGUMENTS}}}, {{"name": "g", "arguments": "{{}}"}}]',
        f"[TOOL_CALLS]f[CALL_ID]abc123XYZ[ARGS]{ARGUMENTS}[TOOL_CALLS]g[ARGS]{{}}",
    ],
)
def test_each_form_of_calls(text):
    assert read(lambda: TagParser("", TOOLS), text) == ("", "", [F, G])
    assert read(lambda: TagParser("", TOOLS), f"<think>\nSo.\n</think>\n\n{text}") == ("So.", "", [F, G])
    assert read(lambda: TagParser("", {}), text) == ("", text, [])


@pytest.mark.parametrize(
    "text",
    [
        " a <tool b <think>c</think> \n",
        "<thin",
        '{"name": "Ada", "age": 3}',
        "[f(x) for x in y]",
        "[f(s=open('x'))]",
        '<tool_call>{"name": "f", "argu',
        "Say <tool_call>no call</tool_call> and more",
        "[TOOL_CALLS]no[TOOL_CALLS]call",
    ],
)
def test_what_is_no_call_stays_as_it_was_written(text):
    assert read(lambda: TagParser("", TOOLS), text) == ("", text, [])


def test_a_template_may_open_the_reasoning_and_an_argument_may_hold_a_tag():
    text = 'Why.\n</think>\n\nLook:\n<tool_call>{"name": "f", "arguments": {"s": "</tool_call>"}}</tool_call>'
    assert read(lambda: TagParser("user<think>\n", TOOLS), text) == ("Why.", "Look:", [("f", {"s": "</tool_call>"})])


@pytest.mark.parametrize(
    ("chat_template", "prompt", "text", "expected"),
    [
        (
            "<|channel|>",
            "<|start|>assistant",
            "<|channel|>analysis<|message|>So.<|end|><|start|>assistant<|channel|>final<|message|>Yes.",
            ("So.", "Yes.", []),
        ),
        (
            "<|channel|>",
            "<|start|>assistant",
            f"<|channel|>commentary to=functions.f <|constrain|>json<|message|>{ARGUMENTS}",
            ("", "", [F]),
        ),
        (
            "<|tool_call>",
            "<|turn>model\n",
            '<|channel>thought\nSo.<channel|>Yes.<|tool_call>call:f{s:<|"|>7<|"|>,n:7}<tool_call|>',
            ("So.", "Yes.", [F]),
        ),
        ("own", "A:", 'Yes.<c>{"name": "g", "arguments": {}}</c>', ("", "Yes.", [G])),
        ("own", "A:", 'Yes.<c>{"name": ', ("", 'Yes.<c>{"name": ', [])),
    ],
)
def test_response_templates(chat_template, prompt, text, expected):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({piece: index for index, piece in enumerate(alphabet)}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=chat_template)
    if chat_template == "own":
        calls = {"open": "<c>", "close": "</c>", "content": "json", "repeats": True}
        tokenizer.response_template = {"start_anchor": "A:", "fields": {"content": {}, "tool_calls": calls}}
    replies = ReplyFormat(tokenizer)
    assert read(lambda: replies.parser(tokenizer.encode(prompt), TOOLS), text) == expected
