"""The forms in which models write a tool call, and the JSON schema that forces one."""

import ast
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

Tools = Mapping[str, Mapping[str, Any]]
"""The JSON schema of each tool's arguments, by its name."""
CALL_TAGS = {
    "<tool_call>": "</tool_call>",  # Hermes, Qwen, GLM, SmolLM
    "[TOOL_CALLS]": "[TOOL_CALLS]",  # Mistral
    "<|python_tag|>": "<|python_tag|>",  # Llama 3
    "<|python_start|>": "<|python_end|>",  # Llama 4
    "<|tool_call|>": "<|/tool_call|>",  # Phi-4-mini, Granite 3
}
"""What opens a call, and what closes it. The end of the answer does too."""
MISTRAL_TAGS = ("[ARGS]", "[CALL_ID]")
XML_FUNCTION = re.compile(r"<function=([^>\n]+)>(.*?)</function>\s*", re.DOTALL)
XML_PARAMETER = re.compile(r"<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>", re.DOTALL)
GLM_CALL = re.compile(r"([\w.-]+)\s*(<arg_key>.*</arg_value>)?", re.DOTALL)
GLM_PARAMETER = re.compile(r"<arg_key>(.*?)</arg_key>\s*<arg_value>(.*?)</arg_value>", re.DOTALL)
MISTRAL_CALL = re.compile(r"([\w.-]+)(?:\[CALL_ID\]\w*)?(?:\[ARGS\])?\s*(\{.*\})", re.DOTALL)
PYTHON_CONSTANTS = {"True": "true", "False": "false", "None": "null"}


class ToolCall(NamedTuple):
    name: str
    arguments: str
    """A JSON object."""


def parse_calls(text: str, tools: Tools) -> list[ToolCall]:
    """Of the text between a call's tags. Empty if it is not wholly calls."""
    text = text.strip()
    try:
        return [call_of(record) for record in _records(text, tools)]
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):  # the last is of Python's parser
        return []


def call_of(record: object) -> ToolCall:
    """Raises ValueError unless it has a name and arguments."""
    function = record.get("function", record) if isinstance(record, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise ValueError("no name")
    arguments = function.get("arguments", function.get("parameters", {}))
    if isinstance(arguments, str):
        arguments = json.loads(arguments)
    if not isinstance(arguments, dict):
        raise ValueError("no arguments")
    return ToolCall(function["name"], json.dumps(arguments, ensure_ascii=False, allow_nan=False))


def untagged_starts(tools: Tools) -> list[str]:
    """How an answer starts that may be calls without any tag, as Llama writes them."""
    return ["{", "[{", "<function=", *(f"[{name}(" for name in tools)]


def _records(text: str, tools: Tools) -> Iterator[object]:
    if text.startswith("<function="):
        if XML_FUNCTION.sub("", text):
            raise ValueError("unclosed")
        for name, body in XML_FUNCTION.findall(text):
            is_json = body.lstrip().startswith("{")
            yield {"name": name, "arguments": body if is_json else _typed(XML_PARAMETER.findall(body), tools.get(name))}
    elif re.match(r"\{|\[\s*\{", text):
        while text:
            value, end = json.JSONDecoder(strict=False).raw_decode(text)
            yield from value if isinstance(value, list) else [value]
            text = text[end:].lstrip(";, \n")
    elif match := MISTRAL_CALL.fullmatch(text):
        yield {"name": match[1], "arguments": match[2]}
    elif (match := GLM_CALL.fullmatch(text)) and (match[2] or match[1] in tools):
        yield {"name": match[1], "arguments": _typed(GLM_PARAMETER.findall(text), tools.get(match[1]))}
    else:
        yield from _python_calls(text)


def _python_calls(text: str) -> Iterator[object]:
    """`[f(a=1), g()]`. Only literals are read, and nothing is run."""
    tree = ast.parse(text, mode="eval").body
    for call in tree.elts if isinstance(tree, ast.List) else [tree]:
        if not isinstance(call, ast.Call) or call.args or not all(each.arg for each in call.keywords):
            raise ValueError("no call by keywords")
        arguments = {each.arg: ast.literal_eval(each.value) for each in call.keywords}
        yield {"name": ast.unparse(call.func), "arguments": arguments}


def _typed(pairs: Sequence[tuple[str, str]], schema: Mapping[str, Any] | None) -> dict[str, Any]:
    """XML does not tell 7 from "7", so the tool's schema does."""
    properties = (schema or {}).get("properties")
    arguments: dict[str, Any] = {}
    for name, text in pairs:
        types = set(_types(properties.get(name) if isinstance(properties, dict) else None))
        try:
            value = json.loads(PYTHON_CONSTANTS.get(text.strip(), text))
        except ValueError:
            value = text
        arguments[name] = text if "string" in types and not (value is None and "null" in types) else value
    return arguments


def _types(schema: object) -> Iterator[object]:
    if isinstance(schema, dict):
        named = schema.get("type")
        yield from named if isinstance(named, list) else [named]
        yield from ("string" for each in schema.get("enum", ()) if isinstance(each, str))
        for choice in (*schema.get("anyOf", ()), *schema.get("oneOf", ())):
            yield from _types(choice)


def calls_schema(tools: Tools, or_else: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """One call of any of the tools, as `{"name": ..., "arguments": ...}`, or else JSON of the other schema."""
    definitions = {f"tool{index}": _closed(schema) for index, schema in enumerate(tools.values())}
    choices: list[dict[str, Any]] = [
        {
            "type": "object",
            "properties": {"name": {"const": name}, "arguments": {"$ref": f"#/$defs/{key}"}},
            "required": ["name", "arguments"],
            "additionalProperties": False,
        }
        for name, key in zip(tools, definitions, strict=True)
    ]
    if or_else is not None:
        definitions["other"] = dict(or_else)
        choices.append({"$ref": "#/$defs/other"})
    return {"anyOf": choices, "$defs": {key: _moved(each, f"#/$defs/{key}") for key, each in definitions.items()}}


def _closed(parameters: Mapping[str, Any]) -> dict[str, Any]:
    """A function takes no arguments but those that it lists, though JSON Schema's default allows any."""
    return {"type": "object", **({"additionalProperties": False} if "properties" in parameters else {}), **parameters}


def _moved(schema: Any, root: str) -> Any:
    """A schema whose references to its own parts still hold once it lies at `root` of another."""
    if isinstance(schema, list):
        return [_moved(each, root) for each in schema]
    if not isinstance(schema, dict):
        return schema
    moved = {key: _moved(value, root) for key, value in schema.items() if key not in ("$id", "$schema")}
    if isinstance(reference := schema.get("$ref"), str) and reference.startswith("#"):
        moved["$ref"] = root + reference[1:]
    return moved
