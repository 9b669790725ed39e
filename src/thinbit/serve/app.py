"""The routes, and what guards them: the API key, and the limits on the body and the queue."""

import asyncio
import secrets
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from urllib.parse import urlsplit

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from thinbit.serve.choices import Choice, Json
from thinbit.serve.completion import DISCONNECTED, Completion, error_response, json_response
from thinbit.serve.engine import Engine, failure, log
from thinbit.serve.model import ServedModel
from thinbit.serve.protocol import ApiError, ChatRequest, CompletionRequest, Parsed, parse
from thinbit.serve.settings import Settings

BODY_SECONDS = 60
PREPARING_THREADS = 2
"""A slow request leaves the other one free. They are few, since a tokenizer caches megabytes of words in each."""
LOOPBACK_NAMES = ("localhost", "127.0.0.1", "::1")


def make_app(name: str, model: ServedModel, engine: Engine, settings: Settings) -> FastAPI:
    api = Api(name, model, engine, settings)
    app = FastAPI(openapi_url=None)
    app.add_route("/v1/chat/completions", api.chat, ["POST"])
    app.add_route("/v1/completions", api.complete, ["POST"])
    app.add_route("/v1/models", api.models, ["GET"])
    app.add_route("/v1/models/{name:path}", api.one_model, ["GET"])
    app.add_route("/health", api.health, ["GET"])
    for kind in (ApiError, HTTPException, ClientDisconnect):
        app.add_exception_handler(kind, _on_error)
    return app


class Api:
    def __init__(self, name: str, model: ServedModel, engine: Engine, settings: Settings) -> None:
        self._name, self._model, self._engine, self._settings = name, model, engine, settings
        self._created = int(time.time())
        self._preparing = ThreadPoolExecutor(PREPARING_THREADS, "prepare")
        self._admitted = 0
        """Sequences that are being tokenized, wait or run."""

    async def chat(self, request: Request) -> Response:
        fields = await self._read(request, ChatRequest)
        return await self._start(fields, fields.n, self._model.chat)

    async def complete(self, request: Request) -> Response:
        fields = await self._read(request, CompletionRequest)
        return await self._start(fields, fields.n * len(fields.prompts), self._model.complete)

    async def models(self, request: Request) -> Response:
        self._authorize(request)
        return json_response({"object": "list", "data": [self._card()]})

    async def one_model(self, request: Request) -> Response:
        self._authorize(request)
        self._check_name(request.path_params["name"])
        return json_response(self._card())

    async def health(self, request: Request) -> Response:
        counts = ("running", "waiting", "free_tokens", "cache_tokens")
        return json_response({name: getattr(self._engine.scheduler, name) for name in counts})

    def _card(self) -> Json:
        card = {"id": self._name, "object": "model", "created": self._created, "owned_by": "thinbit"}
        return card | {"max_model_len": self._model.max_length}

    def _authorize(self, request: Request) -> None:
        if self._settings.api_key is not None:
            scheme, _, key = request.headers.get("authorization", "").partition(" ")
            matches = secrets.compare_digest(key.strip().encode("latin-1"), self._settings.api_key.encode())
            if scheme.lower() != "bearer" or not matches:
                raise ApiError(401, "The API key is missing or wrong.", code="invalid_api_key")
        elif _is_foreign_page(request.headers.get("origin")):
            raise ApiError(403, "A web page of another host may use this server only if it has an API key.")

    def _check_name(self, name: str | None) -> None:
        if name and name not in (self._name, self._name.rstrip("/").rpartition("/")[2]):
            message = f"The model '{name[:100]}' does not exist. This server has '{self._name}'."
            raise ApiError(404, message, param="model", code="model_not_found")

    async def _read(self, request: Request, kind: type[Parsed]) -> Parsed:
        self._authorize(request)
        self._check_room(1)
        most, body = self._settings.max_body, bytearray()
        message = f"The body is larger than this server's limit of {most:,} bytes."
        if int(request.headers.get("content-length", 0)) > most:
            raise ApiError(413, message, code="request_too_large")
        try:
            async with asyncio.timeout(BODY_SECONDS):
                async for part in request.stream():
                    body += part
                    if len(body) > most:
                        raise ApiError(413, message, code="request_too_large")
        except TimeoutError:
            raise ApiError(408, f"The body did not arrive within {BODY_SECONDS} seconds.") from None
        fields = parse(kind, bytes(body))
        self._check_name(fields.model)
        return fields

    def _check_room(self, count: int) -> None:
        most = self._settings.max_queue
        if count > most:
            message = f"The request has {count} choices, but this server holds at most {most}. Split it."
            raise ApiError(400, message, param="n")
        if self._admitted + count > most:
            raise ApiError(429, f"The server's queue of {most} sequences is full. Try again.", code="queue_full")

    async def _start(self, fields: Parsed, count: int, prepare: Callable[[Parsed], list[Choice]]) -> Response:
        self._check_room(count)
        self._admitted += count
        release = partial(self._release, count)
        try:
            choices = await asyncio.get_running_loop().run_in_executor(self._preparing, prepare, fields)
        except Exception as error:
            release()
            if isinstance(error, ApiError):
                raise
            if isinstance(error, RecursionError):
                raise ApiError(400, "The request is nested too deeply.") from None
            log.exception("A request failed.")
            raise failure(error) from None
        return Completion(self._engine, self._name, fields, choices, release)

    def _release(self, count: int) -> None:
        self._admitted -= count


def _is_foreign_page(origin: str | None) -> bool:
    """Any page that the user visits can make their browser post to 127.0.0.1, and the browser then names it."""
    try:
        parts = urlsplit(origin or "")
    except ValueError:
        return True
    return origin == "null" or (parts.scheme in ("http", "https") and parts.hostname not in LOOPBACK_NAMES)


async def _on_error(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        known = "POST /v1/chat/completions, POST /v1/completions and GET /v1/models"
        error = ApiError(error.status_code, f"{error.detail}: {request.method} {request.url.path}. There are {known}.")
    return error_response(error if isinstance(error, ApiError) else ApiError(DISCONNECTED, "The client has gone."))
