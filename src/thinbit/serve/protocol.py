"""OpenAI's requests and errors. Fields that are not named here are ignored."""

import json
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, StrictInt, ValidationError, field_validator, model_validator

from thinbit.errors import QUOTED_CHARACTERS

MOST_CHOICES = 128
MOST_LOGPROBS = 20
MOST_STOP_STRINGS = 32
LONGEST_STOP_STRING = 256
ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
UNSUPPORTED = {
    "suffix": "Put the model's own fill-in-the-middle tokens into the prompt.",
    "functions": "Give them as tools.",
    "audio": "This server gives text only.",
    "web_search_options": "This server makes no requests of its own.",
    "use_beam_search": "Sample with n instead.",
    "chat_template": "The model's own template is used.",
    "min_tokens": "ignore_eos gives exactly max_tokens.",
    "bad_words": "Ban their tokens with logit_bias.",
    "allowed_token_ids": "Favour them with logit_bias.",
    "include_stop_str_in_output": "The text ends before the stop string.",
    "skip_special_tokens": "Ask for logprobs, which list the tokens.",
    "add_generation_prompt": "Use continue_final_message, or /v1/completions.",
    "truncate_prompt_tokens": "Shorten the prompt.",
    "prompt_logprobs": "Ask /v1/completions for echo and logprobs.",
    "prompt_embeds": "Give text or token ids.",
    "documents": "Give them in chat_template_kwargs, or in a message.",
    "thinking_token_budget": "Use reasoning_effort or max_tokens.",
    **dict.fromkeys(("include_reasoning", "repetition_detection", "logprob_token_ids"), "Leave it out."),
    **dict.fromkeys(("return_token_ids", "return_tokens_as_token_ids", "return_token_offsets"), "Leave it out."),
    **dict.fromkeys(("return_prompt_text", "return_assistant_tokens_mask", "logits_processors"), "Leave it out."),
    **dict.fromkeys(
        ("guided_json", "guided_regex", "guided_choice", "guided_grammar", "structured_outputs", "grammar"),
        "Give a JSON schema in response_format.",
    ),
}
"""Ignoring one of these would give another answer than the client asked for."""
ON_BY_DEFAULT = ("skip_special_tokens", "add_generation_prompt", "include_reasoning")
ZERO_COUNTS = ("prompt_logprobs", "thinking_token_budget")
ENDPOINT_FIELDS = {
    "/v1/completions": ("echo", "add_special_tokens"),
    "/v1/chat/completions": (
        *("tools", "max_completion_tokens", "top_logprobs", "reasoning_effort"),
        *("chat_template_kwargs", "continue_final_message"),
    ),
}
"""The other endpoint refuses them."""
Penalty = Annotated[float, Field(ge=-2, le=2)]
TopCount = Annotated[StrictInt, Field(ge=0, le=MOST_LOGPROBS)]
StopString = Annotated[str, Field(max_length=LONGEST_STOP_STRING)]


class ApiError(Exception):
    def __init__(self, status: int, message: str, *, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param, code

    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else ERROR_TYPES.get(self.status, "invalid_request_error")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}


class Fields(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False, strict=True)

    @model_validator(mode="before")
    @classmethod
    def null_is_the_default(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        return {name: value for name, value in fields.items() if value is not None}


class StreamOptions(Fields):
    include_usage: bool = False


class JsonSchema(Fields):
    definition: dict[str, Any] = Field(alias="schema")


class ResponseFormat(Fields):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: JsonSchema | None = None

    def constraint(self) -> dict[str, Any] | None:
        if self.type != "json_schema":
            return {"type": "object"} if self.type == "json_object" else None
        if self.json_schema is None:
            raise ApiError(400, "response_format: lacks json_schema.", param="response_format")
        return self.json_schema.definition


class Common(Fields):
    """What both kinds of completion take."""

    model: str | None = None
    max_tokens: Annotated[int, Field(ge=0)] | None = None
    n: int = Field(1, ge=1, le=MOST_CHOICES)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    stop: list[StopString] = Field([], max_length=MOST_STOP_STRINGS)
    seed: int | None = None
    temperature: float = Field(1.0, ge=0)
    top_p: float = Field(1.0, ge=0, le=1)
    presence_penalty: Penalty = 0.0
    frequency_penalty: Penalty = 0.0
    logit_bias: dict[Annotated[str, Field(pattern=r"^[0-9]{1,9}$")], Annotated[float, Field(ge=-100, le=100)]] = {}
    response_format: ResponseFormat = ResponseFormat()
    # The rest are vLLM's additions.
    top_k: int = Field(0, ge=-1)
    min_p: float = Field(0.0, ge=0, le=1)
    repetition_penalty: float = Field(1.0, gt=0)
    stop_token_ids: list[int] = []
    ignore_eos: bool = False

    @field_validator("stop", mode="before")
    @classmethod
    def as_list(cls, stop: Any) -> Any:
        return [each for each in (stop if isinstance(stop, list) else [stop]) if each not in ("", None)]


class CompletionRequest(Common):
    prompts: list[str | list[int]] = Field(alias="prompt", min_length=1)
    echo: bool = False
    logprobs: TopCount | None = None
    best_of: int | None = None
    add_special_tokens: bool = True

    @field_validator("prompts", mode="before")
    @classmethod
    def as_batch(cls, prompt: Any) -> Any:
        is_batch = isinstance(prompt, list) and not (prompt and isinstance(prompt[0], int))
        return prompt if is_batch else [prompt]


class Function(Fields):
    name: str = Field(min_length=1, max_length=256)
    description: str = ""
    parameters: dict[str, Any] = {"type": "object", "properties": {}}


class Tool(Fields):
    type: Literal["function"] = "function"
    function: Function


class CalledFunction(Fields):
    name: str
    arguments: str | dict[str, Any] = ""


class PastCall(Fields):
    id: str = ""
    function: CalledFunction


class Message(Fields):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str = ""
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[PastCall] = []
    tool_call_id: str | None = None

    @field_validator("content", mode="before")
    @classmethod
    def as_text(cls, content: Any) -> Any:
        if not isinstance(content, list):
            return content
        for part in content:
            if not (isinstance(part, dict) and part.get("type") == "text" and isinstance(part.get("text"), str)):
                raise ValueError(
                    'This server takes only parts like {"type": "text", "text": "..."}, and fetches no URL'
                )
        return "\n".join(part["text"] for part in content)

    @model_validator(mode="after")
    def has_content(self) -> "Message":
        if self.role != "assistant" and "content" not in self.model_fields_set:
            raise ValueError("The message has no content")
        return self


class ChatRequest(Common):
    messages: list[Message] = Field(min_length=1)
    max_completion_tokens: Annotated[int, Field(ge=1)] | None = None
    logprobs: bool = False
    top_logprobs: TopCount = 0
    tools: list[Tool] = []
    tool_choice: Literal["none", "auto", "required"] | Tool = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    chat_template_kwargs: dict[str, Any] = {}
    continue_final_message: bool = False


Parsed = TypeVar("Parsed", bound=Common)


def parse(kind: type[Parsed], body: bytes) -> Parsed:
    try:
        fields = json.loads(body)
        json.dumps(fields, ensure_ascii=False).encode()  # JSON can spell half a surrogate pair, which is no text
    except (ValueError, RecursionError) as error:
        raise ApiError(400, f"The body is not valid JSON in UTF-8 ({str(error)[:QUOTED_CHARACTERS]}).") from None
    if not isinstance(fields, dict):
        raise ApiError(400, "The body must be a JSON object.")
    elsewhere = {name: f"Only {path} takes it." for path, names in ENDPOINT_FIELDS.items() for name in names}
    for name, advice in (UNSUPPORTED | elsewhere).items():
        if name not in kind.model_fields and _changes_the_answer(name, fields):
            raise ApiError(400, f"{name}: is not supported. {advice}", param=name, code="unsupported_parameter")
    try:
        return kind.model_validate(fields)
    except ValidationError as invalid:
        first = invalid.errors(include_input=False, include_url=False)[0]
    # pydantic puts the member of a union that it tried into the path.
    path = [str(step) for step in first["loc"] if "[" not in str(step) and step not in ("str", "int")]
    param = ".".join(path)[:QUOTED_CHARACTERS]
    raise ApiError(400, f"{param}: {first['msg'].removeprefix('Value error, ')}.", param=param)


def _changes_the_answer(name: str, fields: dict[str, Any]) -> bool:
    """Many clients send every field, with its default."""
    value = fields.get(name)
    if value is None or (name == "add_generation_prompt" and not value and fields.get("continue_final_message")):
        return False
    return name in ZERO_COUNTS or bool(value) != (name in ON_BY_DEFAULT)
