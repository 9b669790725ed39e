"""One completion on the wire, as JSON or as server-sent events, from submitting its sequences to freeing them."""

import asyncio
import json
import secrets
import time
from collections.abc import Callable, Iterator, Sequence

from fastapi import Response
from starlette.types import Receive, Scope, Send

from thinbit.llm.request import Output, Request
from thinbit.serve.choices import Choice, Json
from thinbit.serve.engine import Engine, Job, failure, log
from thinbit.serve.protocol import ApiError, ChatRequest, Common

STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # for nginx
]
CROWD = 16
"""With more sequences running, the tokens of one delivery share an event."""
DISCONNECTED = 499
as_json = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


def json_response(body: Json, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(as_json(body), status, headers, "application/json")


def error_response(error: ApiError) -> Response:
    headers = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}}.get(error.status)
    return json_response(error.body(), error.status, headers)


class Completion(Response):
    """The status line waits for the first token, so that an early failure still gets its own status."""

    def __init__(
        self, engine: Engine, name: str, fields: Common, choices: Sequence[Choice], release: Callable[[], None]
    ) -> None:
        super().__init__()
        self._engine, self._fields, self._choices, self._release = engine, fields, choices, release
        self._open = {choice.request: choice for choice in choices}
        self._started = False
        if isinstance(fields, ChatRequest):
            prefix, kind = "chatcmpl", "chat.completion.chunk" if fields.stream else "chat.completion"
        else:
            prefix, kind = "cmpl", "text_completion"
        self._head: Json = {"id": f"{prefix}-{secrets.token_hex(12)}", "object": kind}
        self._head |= {"created": int(time.time()), "model": name}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        job = Job()
        watcher = asyncio.create_task(_fail_on_disconnect(job, receive))
        self._engine.submit(job, list(self._open))
        try:
            ending = await (self._stream(job, send) if self._fields.stream else self._collect(job))
        except ApiError as error:
            ending = error.with_traceback(None)
        except Exception as error:
            log.exception("A request failed.")
            ending = failure(error)
        finally:
            watcher.cancel()
            self._engine.cancel(list(self._open))
            self._release()
        if isinstance(ending, ApiError) and ending.status == DISCONNECTED:
            return
        if self._started:
            last = ending.body() if isinstance(ending, ApiError) else ending
            await send({"type": "http.response.body", "body": _events([last] if last else []) + b"data: [DONE]\n\n"})
        else:
            response = error_response(ending) if isinstance(ending, ApiError) else json_response(ending)
            await response(scope, receive, send)

    async def _collect(self, job: Job) -> Json | ApiError:
        while self._open:
            for output in _joined(await job.outputs()):
                self._take(output)
        return self._head | {"choices": [choice.whole() for choice in self._choices], "usage": self._usage()}

    async def _stream(self, job: Job, send: Send) -> Json | ApiError:
        """Returns the last event, which is empty without usage."""
        with_usage = self._fields.stream_options.include_usage
        head = self._head | ({"usage": None} if with_usage else {})
        while self._open:
            deltas: list[Json] = []
            outputs = await job.outputs()
            for choice in map(self._take, _joined(outputs) if self._engine.scheduler.running > CROWD else outputs):
                deltas += choice.deltas() if choice else ()
            if not self._started:
                self._started = True
                await send({"type": "http.response.start", "status": 200, "headers": STREAM_HEADERS})
            if deltas:
                body = _events([head | {"choices": [delta]} for delta in deltas])
                await send({"type": "http.response.body", "body": body, "more_body": True})
        return head | {"choices": [], "usage": self._usage()} if with_usage else {}

    def _take(self, output: Output) -> Choice | None:
        """None for what the scheduler made after a stop string, before it heard of that."""
        choice = self._open.get(output.request)
        if choice is not None:
            choice.take(output)
            if choice.finish:
                del self._open[output.request]
                self._engine.cancel([output.request])
        return choice

    def _usage(self) -> Json:
        one_for_each_prompt = self._choices[:: self._fields.n]
        prompt = sum(len(choice.request.prompt) for choice in one_for_each_prompt)
        new = sum(choice.tokens for choice in self._choices)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": new,
            "total_tokens": prompt + new,
            "prompt_tokens_details": {"cached_tokens": sum(choice.cached_tokens for choice in one_for_each_prompt)},
        }


def _joined(outputs: Sequence[Output]) -> Iterator[Output]:
    """One for each request."""
    groups: dict[Request, list[Output]] = {}
    for output in outputs:
        groups.setdefault(output.request, []).append(output)
    for group in groups.values():
        yield group[-1]._replace(
            tokens=[token for output in group for token in output.tokens],
            logprobs=[each for output in group for each in output.logprobs or ()],
            prompt_logprobs=group[0].prompt_logprobs,
        )


def _events(bodies: Sequence[Json]) -> bytes:
    return "".join(f"data: {as_json(body)}\n\n" for body in bodies).encode()


async def _fail_on_disconnect(job: Job, receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    job.fail(ApiError(DISCONNECTED, "The client has gone."))
