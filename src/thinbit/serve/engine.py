"""Runs the scheduler in one thread for the event loop in another. Neither ever waits for the other."""

import asyncio
import contextlib
import logging
import math
import queue
import time
from collections.abc import Callable, Iterable, Sequence
from functools import partial

from thinbit.errors import ThinbitError, first_line, is_out_of_memory
from thinbit.llm.request import Output, Request
from thinbit.llm.scheduler import Scheduler
from thinbit.serve.protocol import ApiError

SHORTEST_INTERVAL = 0.03
INTERVAL_FOR_EACH_JOB = 0.001
"""Seconds between two deliveries of tokens. For each, the event loop takes the GIL from the scheduler."""
IDLE_SECONDS = 0.1
log = logging.getLogger("thinbit.serve")


class Job:
    """The sequences of one HTTP request, and the outputs that wait for it. It belongs to the event loop."""

    def __init__(self) -> None:
        self.loop = asyncio.get_running_loop()
        self._outputs: list[Output] = []
        self._error: ApiError | None = None
        self._arrived = asyncio.Event()

    def deliver(self, outputs: Iterable[Output]) -> None:
        self._outputs += outputs
        self._arrived.set()

    def fail(self, error: ApiError) -> None:
        self._error = self._error or error
        self._arrived.set()

    async def outputs(self) -> list[Output]:
        """All that have come since the last call."""
        await self._arrived.wait()
        self._arrived.clear()
        if self._error:
            raise self._error
        outputs, self._outputs = self._outputs, []
        return outputs


class Engine:
    """Only `run` touches the scheduler. Any thread, or a signal handler, may call the other methods."""

    def __init__(self, new_scheduler: Callable[[], Scheduler]) -> None:
        self._new_scheduler = new_scheduler
        self.scheduler = new_scheduler()
        self._commands: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        self._jobs: dict[Request, Job] = {}
        self._unanswered: set[Request] = set()
        self._held: dict[Job, list[Output]] = {}
        self._delivered_at = 0.0
        self._deadline = math.inf

    def submit(self, job: Job, requests: Sequence[Request]) -> None:
        self._commands.put(partial(self._add, job, requests))

    def cancel(self, requests: Sequence[Request]) -> None:
        self._commands.put(partial(self._cancel, requests))

    def stop(self, after_seconds: float = 0.0) -> None:
        """Whatever still runs by then fails."""
        self._deadline = min(self._deadline, time.monotonic() + after_seconds)
        self._commands.put(lambda: None)

    def run(self) -> None:
        try:
            while time.monotonic() < self._deadline:
                try:
                    with self.scheduler.context():  # a step costs less inside it
                        while time.monotonic() < self._deadline:
                            self._turn()
                    return
                except Exception as error:
                    log.exception("The scheduler failed, and starts anew.")
                    self._fail_all(failure(error))
                self.scheduler.close()  # out here, since the traceback holds on to the memory
                self.scheduler = self._new_scheduler()
        finally:
            self._obey()
            self._fail_all(ApiError(503, "The server is shutting down.", code="shutting_down"))
            self.scheduler.close()

    def _turn(self) -> None:
        if not self.scheduler.busy:
            self._deliver(list(self._held))
            with contextlib.suppress(queue.Empty):
                self._commands.get(timeout=IDLE_SECONDS)()
        self._obey()
        if self.scheduler.busy:
            self._collect(self.scheduler.step())

    def _obey(self) -> None:
        while not self._commands.empty():
            self._commands.get()()

    def _add(self, job: Job, requests: Sequence[Request]) -> None:
        self._jobs |= dict.fromkeys(requests, job)
        self._unanswered.update(requests)
        try:
            for request in requests:
                self.scheduler.add(request)
        except ThinbitError as error:
            self._cancel(requests)
            _call_in_loop(job, partial(job.fail, ApiError(400, str(error))))

    def _cancel(self, requests: Sequence[Request]) -> None:
        for request in requests:
            self._unanswered.discard(request)
            if self._jobs.pop(request, None):
                self.scheduler.cancel(request)

    def _collect(self, outputs: Sequence[Output]) -> None:
        """A first and a last token go out at once, and the others together."""
        urgent = set()
        for output in outputs:
            job = self._jobs.pop(output.request) if output.finish else self._jobs[output.request]
            self._held.setdefault(job, []).append(output)
            if output.finish or output.request in self._unanswered:
                self._unanswered.discard(output.request)
                urgent.add(job)
        now = time.monotonic()
        if self._held and now - self._delivered_at >= max(SHORTEST_INTERVAL, INTERVAL_FOR_EACH_JOB * len(self._held)):
            self._delivered_at = now
            self._deliver(list(self._held))
        else:
            self._deliver(list(urgent))

    def _deliver(self, jobs: Sequence[Job]) -> None:
        if jobs:
            _call_in_loop(jobs[0], partial(_deliver_each, {job: self._held.pop(job) for job in jobs}))

    def _fail_all(self, error: ApiError) -> None:
        self._deliver(list(self._held))
        for job in set(self._jobs.values()):
            _call_in_loop(job, partial(job.fail, error))
        self._jobs, self._unanswered = {}, set()


def failure(error: BaseException | None) -> ApiError:
    """Of a request that had begun to run."""
    if is_out_of_memory(error) or "out of memory" in str(error):
        return ApiError(503, "The server ran out of memory. Try again, or send less.", code="out_of_memory")
    return ApiError(500, f"Generating failed: {first_line(error or Exception())}.")


def _deliver_each(outputs: dict[Job, list[Output]]) -> None:
    for job, own in outputs.items():
        job.deliver(own)


def _call_in_loop(job: Job, call: Callable[[], object]) -> None:
    with contextlib.suppress(RuntimeError):  # the loop has closed
        job.loop.call_soon_threadsafe(call)
