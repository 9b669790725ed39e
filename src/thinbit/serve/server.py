"""The process: the socket, uvicorn in a thread of its own, the engine in the caller's, and draining on a signal."""

import contextlib
import gc
import ipaddress
import signal
import socket
import threading
from collections.abc import Callable, Iterator
from typing import Any

import uvicorn

from thinbit.errors import explained
from thinbit.llm.generator import Generator, told_by_notes
from thinbit.llm.scheduler import Scheduler
from thinbit.recipes.generate import open_generator, slow_layers
from thinbit.serve.app import make_app
from thinbit.serve.engine import Engine
from thinbit.serve.model import ServedModel
from thinbit.serve.settings import Settings

LAST_WORDS_SECONDS = 2
"""For sending the errors of the requests that draining cut short."""
KEEP_ALIVE_SECONDS = 75
"""Longer than clients keep an idle connection, so that none is closed just as a request is sent on it."""
OPEN_TO_ALL = "Other machines can reach this server, and it has no API key."


def serve(
    model: str, settings: Settings, on_ready: Callable[["Server"], object], name: str | None = None, **options: Any
) -> None:
    """Returns once a signal has drained it. `options` are those of `open_generator`."""
    with bound_socket(settings) as listener, told_by_notes():
        opened, generator = open_generator(model, **options)
        server = Server(name or model, generator, opened.tokenizer, listener, settings)
        server.notes += [*opened.notes, *(f"slow: a layer {reason}" for reason in slow_layers(opened))]
        gc.collect()
        gc.freeze()  # a full collection over torch's and transformers' objects would stall every stream
        with _on_signals(server.drain):
            on_ready(server)
            server.run()


@contextlib.contextmanager
def bound_socket(settings: Settings) -> Iterator[socket.socket]:
    """It is bound before the model loads, so that a port in use is told at once."""
    with contextlib.ExitStack() as stack:
        with _listening(settings):
            family, kind, protocol, _, address = socket.getaddrinfo(
                settings.host, settings.port, type=socket.SOCK_STREAM, proto=socket.IPPROTO_TCP
            )[0]
            listener = stack.enter_context(socket.socket(family, kind, protocol))
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            listener.bind(address)
        yield listener


class Server:
    """Once it is built, clients may connect. `run` answers them."""

    def __init__(
        self, name: str, generator: Generator, tokenizer: Any, listener: socket.socket, settings: Settings
    ) -> None:
        def new_scheduler() -> Scheduler:
            scheduler = generator.scheduler(max_running=settings.max_running, cache_tokens=settings.cache_tokens)
            scheduler.warm_up()
            return scheduler

        self.name, self._listener, self._settings = name, listener, settings
        self.engine = Engine(new_scheduler)
        model = ServedModel(generator, tokenizer, self.engine.scheduler.max_length, settings.max_prompt_tokens)
        config = uvicorn.Config(
            make_app(name, model, self.engine, settings),
            log_level="warning",
            access_log=False,
            lifespan="off",
            ws="none",
            timeout_keep_alive=KEEP_ALIVE_SECONDS,
        )
        self._http = uvicorn.Server(config)
        host, port = listener.getsockname()[:2]
        self.url = f"http://[{host}]:{port}/v1" if ":" in host else f"http://{host}:{port}/v1"
        self.loop = generator.loop
        self.notes = list(dict.fromkeys([*generator.notes, *self.engine.scheduler.notes, *model.notes]))
        if settings.api_key is None and not ipaddress.ip_address(host).is_loopback:
            self.notes.append(OPEN_TO_ALL)
        with _listening(settings):
            listener.listen(config.backlog)

    def run(self) -> None:
        """The model stays in the thread that loaded it, where torch's pool of threads already is."""
        http = threading.Thread(target=self._run_http, name="http", daemon=True)
        http.start()
        try:
            self.engine.run()
        finally:
            self._http.should_exit = True
            http.join(LAST_WORDS_SECONDS)
            self._http.force_exit = True

    def drain(self) -> None:
        """Takes no more requests, and lets those finish that it has. A second call ends them too."""
        self.engine.stop(0 if self._http.should_exit else self._settings.drain_seconds)
        self._http.should_exit = True

    def _run_http(self) -> None:
        try:
            self._http.run([self._listener])
        finally:
            self.engine.stop()


def _listening(settings: Settings) -> contextlib.AbstractContextManager[None]:
    fault = f"cannot listen on {settings.host}, port {settings.port}"
    return explained(fault, "Give another `port` or `host`.", OSError, UnicodeError)


@contextlib.contextmanager
def _on_signals(call: Callable[[], object]) -> Iterator[None]:
    numbers = [each for each in (signal.SIGINT, signal.SIGTERM) if signal.getsignal(each) is not signal.SIG_IGN]
    before = {number: signal.signal(number, lambda *_: call()) for number in numbers}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
