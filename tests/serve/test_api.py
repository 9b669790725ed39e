"""The answers, through the real openai client. Expected values are transformers'."""

import copy
import json

import pydantic
import pytest
import torch
from support import tiny
from tokenizers.processors import TemplateProcessing

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client says so of /v1/completions
HI = [{"role": "user", "content": "Hi"}]
GREEDY = {"model": "org/tiny", "temperature": 0, "max_tokens": 24}


class Place(pydantic.BaseModel):
    warm: bool


class Forecast(pydantic.BaseModel):
    place: Place


WEATHER = {"type": "function", "function": {"name": "weather", "parameters": Forecast.model_json_schema()}}
CLOCK = {"type": "function", "function": {"name": "clock"}}


def continuation(model, tokenizer, text, count=24):
    ids = torch.tensor([tokenizer.encode(text)])
    return model.generate(ids, max_new_tokens=count, do_sample=False)[0, ids.shape[1] :].tolist()


def say(running, tokenizer, text):
    """The model's next answer is this text. Returns a list that gets the prompt."""
    script, prompts = iter([*tokenizer.encode(text), 0, 0]), []

    def force(ids, scores):
        prompts[:] = prompts or [tokenizer.decode(ids[0])]
        return scores.index_fill(1, torch.tensor(next(script, 0)), 1e4)

    running.generator.processor = force
    return prompts


@pytest.mark.filterwarnings("ignore::thinbit.llm.generator.SlowLoopWarning")
@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_chat_is_the_models_answer_streamed_or_not(start, model, tokenizer, kind):
    model = model if kind == "llama" else tiny("gpt2", vocab_size=257)
    client, tokens = start(model).client, continuation(model, tokenizer, "user:Hi;")
    assert [each.id for each in client.models.list()] == [client.models.retrieve("tiny").id] == ["org/tiny"]
    whole = client.chat.completions.create(messages=HI, **GREEDY)
    assert (whole.choices[0].message.content, whole.choices[0].finish_reason) == (tokenizer.decode(tokens), "length")
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens, whole.usage.total_tokens) == (8, 24, 32)

    parts = [{"role": "user", "content": [{"type": "text", "text": "Hi"}]}]
    stream = client.chat.completions.create(
        messages=parts, stream=True, stream_options={"include_usage": True}, **GREEDY
    )
    *chunks, usage = stream
    assert "".join(each.choices[0].delta.content or "" for each in chunks) == tokenizer.decode(tokens)
    assert (chunks[0].choices[0].delta.role, chunks[-1].choices[0].finish_reason) == ("assistant", "length")
    assert (usage.choices, usage.usage) == ([], whole.usage)


def test_seeded_choices_differ_and_repeat_whatever_else_runs(start):
    create = start().client.completions.create
    alone = [each.text for each in create(model="tiny", prompt="b", n=3, seed=5).choices]
    texts = [""] * 6
    for chunk in create(model="tiny", prompt=["a longer one", "b"], n=3, seed=5, stream=True):
        texts[chunk.choices[0].index] += chunk.choices[0].text
    assert texts[3:] == alone and len(set(texts)) == 6


def test_a_stop_string_cuts_the_text_and_the_usage(start, tokenizer):
    running = start()
    for stream in (False, True):
        say(running, tokenizer, "é E END more")
        result = running.client.completions.create(prompt="a", stop=["END", "x"], logprobs=0, stream=stream, **GREEDY)
        choices = [each.choices[0] for each in (result if stream else [result])]
        assert ("".join(each.text for each in choices), choices[-1].finish_reason) == ("é E ", "stop")
        tokens = [token for each in choices for token in each.logprobs.tokens]
        assert tokens == ["bytes:\\xc3", "bytes:\\xa9", *" E END"] and (stream or result.usage.completion_tokens == 8)


@pytest.mark.parametrize("count", [0, 1])
def test_echo_scores_the_prompt_as_lm_eval_asks(start, model, tokenizer, count):
    prompts = [tokenizer.encode(text) for text in ("One, two and three. " * 3, "a")]
    result = start().client.completions.create(prompt=prompts, echo=True, logprobs=1, **GREEDY | {"max_tokens": count})
    for ids, choice in zip(prompts, result.choices, strict=True):
        expected, found = model(torch.tensor([ids])).logits[0].log_softmax(-1), choice.logprobs
        own = [expected[place, token].item() for place, token in enumerate(ids[1:])] + [
            expected[-1].max().item()
        ] * count
        assert found.token_logprobs[0] is found.top_logprobs[0] is None
        assert found.token_logprobs[1:] == pytest.approx(own, abs=1e-3)
        likeliest = [max(top.values()) for top in found.top_logprobs[1:]]
        assert likeliest == pytest.approx(expected.amax(-1).tolist()[: len(own)], abs=1e-3)
        assert choice.text.startswith(tokenizer.decode(ids)) and found.text_offset == list(range(len(ids) + count))


def test_chat_logprobs_spell_the_content(start, model, tokenizer):
    (choice,) = start().client.chat.completions.create(messages=HI, logprobs=True, top_logprobs=3, **GREEDY).choices
    tokens = choice.logprobs.content
    assert bytes(byte for each in tokens for byte in each.bytes).decode(errors="replace") == choice.message.content
    expected = model(torch.tensor([tokenizer.encode("user:Hi;")])).logits[0, -1].log_softmax(-1).topk(3).values
    assert [each.logprob for each in tokens[0].top_logprobs] == pytest.approx(expected.tolist(), abs=1e-3)


def test_a_schema_and_a_forced_tool_hold_even_on_random_weights(start):
    chat, options = start().client.chat.completions, {"model": "tiny", "messages": HI, "seed": 0, "max_tokens": 400}
    thinking = {"chat_template_kwargs": {"enable_thinking": True}}
    assert chat.parse(response_format=Forecast, extra_body=thinking, **options).choices[0].message.parsed
    named = {"type": "function", "function": {"name": "weather"}}
    strict = copy.deepcopy(WEATHER)
    for each in (schema := strict["function"]["parameters"], schema["$defs"]["Place"]):
        each["additionalProperties"] = False
    for tools, tool_choice in (([CLOCK, strict], named), ([strict], "required")):
        (choice,) = chat.create(tools=tools, tool_choice=tool_choice, **options).choices
        (call,) = choice.message.tool_calls
        assert (choice.finish_reason, choice.message.content, call.function.name) == ("tool_calls", None, "weather")
        Forecast.model_validate_json(call.function.arguments)


def test_reasoning_and_tool_calls_stream_and_go_back_in(start, tokenizer):
    running = start()
    chat, options = running.client.chat.completions, {"model": "tiny", "tools": [WEATHER, CLOCK]}
    calls = [{"name": "weather", "arguments": {"city": "Oslo"}}, {"name": "clock", "arguments": {}}]
    text = "Hm.</think>\nLet me see.\n" + "\n".join(f"<tool_call>{json.dumps(call)}</tool_call>" for call in calls)
    thinking = {"chat_template_kwargs": {"enable_thinking": True}}
    prompt = say(running, tokenizer, text)
    events = [each.choices[0] for each in chat.create(messages=HI, extra_body=thinking, stream=True, **options)]
    assert prompt == ["[weather][clock]user:Hi;<think>"] and events[-1].finish_reason == "tool_calls"
    assert "".join(getattr(each.delta, "reasoning_content", "") for each in events) == "Hm."
    streamed = [(call.index, call.function.name) for each in events for call in each.delta.tool_calls or ()]
    assert streamed == [(0, "weather"), (1, "clock")]

    say(running, tokenizer, text)
    message = chat.create(messages=HI, extra_body=thinking, parallel_tool_calls=False, **options).choices[0].message
    (call,) = message.tool_calls
    assert (message.content, json.loads(call.function.arguments)) == ("Let me see.", {"city": "Oslo"})
    prompt = say(running, tokenizer, "Cold.")
    result = {"role": "tool", "tool_call_id": call.id, "content": "3 C"}
    (choice,) = chat.create(messages=[*HI, message, result], tool_choice="none", **options).choices
    assert prompt == ["user:Hi;assistant:Let me see.Oslo;tool:3 C;"]
    assert (choice.message.content, choice.message.tool_calls, choice.finish_reason) == ("Cold.", None, "stop")


def test_tools_are_written_out_for_a_template_that_knows_none(start, tokenizer):
    tokenizer = copy.deepcopy(tokenizer)
    tokenizer.chat_template = "{% for m in messages %}{{ m.role }}:{{ m.content }};{% endfor %}"
    running = start(tokenizer=tokenizer)
    prompt = say(running, tokenizer, "Noon.")
    call = {"id": "1", "type": "function", "function": {"name": "clock", "arguments": "{}"}}
    earlier = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "tool_call_id": "1", "content": "12"}]
    running.client.chat.completions.create(model="tiny", messages=HI + earlier, tools=[CLOCK])
    tools, rest = prompt[0].split("Hi;")
    assert '"name": "clock"' in tools and "knows no tools" in running.server.notes[-1]
    expected = '<tool_call>{"name": "clock", "arguments": {}}</tool_call>;user:<tool_response>12</tool_response>;'
    assert rest == f"assistant:{expected}"


@pytest.mark.parametrize("adds_bos", [False, True])
def test_offsets_point_into_an_echo_with_special_tokens(start, tokenizer, adds_bos):
    tokenizer = copy.deepcopy(tokenizer)
    if adds_bos:
        tokenizer.backend_tokenizer.post_processor = TemplateProcessing("<end> $A", special_tokens=[("<end>", 0)])
    create = start(tokenizer=tokenizer).client.completions.create
    (choice,) = create(prompt="<end>é b<end>c", echo=True, logprobs=0, **GREEDY | {"max_tokens": 1}).choices
    assert choice.logprobs.text_offset == [0] * adds_bos + [0, 5, 5, 6, 7, 8, 13, 14]


def test_a_stop_string_may_be_a_special_token(start, tokenizer):
    running = start()
    say(running, tokenizer, "a<end>b")
    result = running.client.completions.create(prompt="a", stop="<end>", extra_body={"ignore_eos": True}, **GREEDY)
    assert (result.choices[0].text, result.choices[0].finish_reason) == ("a", "stop")
