"""Runs the sweep's tasks in children: on this rank alone, or on every rank at once."""

import os
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import asdict, replace
from typing import IO, Any

from thinbit.errors import ThinbitError
from thinbit.train.sweep import memory, team
from thinbit.train.sweep.children import POLL_SECONDS, Child, Launcher, Outcome
from thinbit.train.sweep.records import Point, Status
from thinbit.train.sweep.subject import Subject

MEASURE, REHEARSE = "thinbit.train.sweep.trial:measure", "thinbit.train.sweep.trial:rehearse"
REHEARSAL_CORES, REHEARSAL_HOST_BYTES = 2, 4e9
FAREWELL_SECONDS = 10.0


class Runner:
    def __init__(self, launcher: Launcher, subject: IO[bytes], machine: dict[str, Any]) -> None:
        """`machine` holds the arguments that every task gets."""
        self.launcher, self.subject, self.machine = launcher, subject, machine
        self.team = team.Team() if team.place()[1] > 1 else None

    def alone(self, task: str, seconds: float, **arguments: Any) -> Outcome:
        start = time.monotonic()
        if not self.launcher.ready(seconds):
            return Outcome(Status.TIMED_OUT, reason=f"stopped after {seconds:.0f} s")
        return self._start(task, arguments).wait(seconds - (time.monotonic() - start))

    def trial(self, point: Point, seconds: float) -> Outcome:
        if self.team is None:
            return self._trial(point, seconds)
        self.team.give({"trial": [point, seconds]})
        outcomes = [self._trial(point, seconds), *(Outcome(**answer) for answer in self.team.answers())]
        rank, worst = min(enumerate(outcomes), key=lambda pair: list(Status).index(Status(pair[1].status)))
        if worst.status != Status.OK:
            return replace(worst, reason=": ".join(filter(None, [f"rank {rank}", worst.reason])))
        peak = max(outcome.values["peak_bytes"] for outcome in outcomes)
        return replace(worst, values=worst.values | {"peak_bytes": peak})

    def rehearse(self, needs: Sequence[tuple[Point, float]], room: float, seconds: float) -> None:
        """Compiles for several points at once, as far as the cores go and the bytes that each needs fit in `room`."""
        if self.team:
            self.team.give({"rehearse": [needs, room, seconds]})
        self._rehearse(needs, room, seconds)
        if self.team:
            self.team.answers(seconds + team.PATIENCE)

    def follow(self) -> Any:
        """What every rank but 0 does. Returns the results that rank 0 ends with."""
        assert self.team
        while True:
            match self.team.take():
                case {"trial": [point, seconds]}:
                    self.team.answer(asdict(self._trial(Point(*point), seconds)))
                case {"rehearse": [needs, room, seconds]}:
                    self._rehearse([(Point(*point), need) for point, need in needs], room, seconds)
                    self.team.answer(None)
                case ending:
                    self.team.answer(None)
                    if "error" in ending:
                        raise team.LeaderError(ending["error"])
                    return ending["results"]

    def dismiss(self, **ending: Any) -> None:
        if self.team:
            with suppress(ThinbitError):  # ranks that are gone need no dismissal
                self.team.raise_alarm()
                self.team.give(ending)
                self.team.answers(FAREWELL_SECONDS)

    def _start(self, task: str, arguments: dict[str, Any]) -> Child:
        return Child(self.launcher, self.subject, task, {"machine": self.machine, **arguments})

    def _trial(self, point: Point, seconds: float) -> Outcome:
        self.launcher.ready(team.PATIENCE)
        child = self._start(MEASURE, {"point": point, "group": self.team.group if self.team else None})
        if self.team is None:
            return child.wait(seconds)
        outcome = child.wait(seconds, give_up=self.team.alarmed)
        if outcome.status != Status.OK:
            self.team.raise_alarm()
        return outcome

    def _rehearse(self, needs: Sequence[tuple[Point, float]], room: float, seconds: float) -> None:
        """How a rehearsal ends does not matter: its trial compiles what is missing, and reports any error."""
        (rank, ranks), deadline = team.local_place(), time.monotonic() + seconds
        waiting, slots = list(needs[rank::ranks]), rehearsal_slots()
        running: dict[Child, float] = {}
        if not self.launcher.ready(seconds):
            return
        with ExitStack() as stack:
            while (waiting or running) and time.monotonic() < deadline:
                for point, need in list(waiting):
                    if not running or (len(running) < slots and sum(running.values()) + need <= room):
                        child = self._start(REHEARSE, {"point": point, "cores": REHEARSAL_CORES})
                        running[stack.enter_context(closing(child))] = need
                        waiting.remove((point, need))
                time.sleep(POLL_SECONDS)
                running = {child: need for child, need in running.items() if not child.has_ended()}


def rehearsal_slots() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    slots = min(cores // REHEARSAL_CORES, int(memory.host_available() // REHEARSAL_HOST_BYTES))
    return max(1, slots // team.local_place()[1])


@contextmanager
def running(subject: Subject, machine: dict[str, Any]) -> Iterator[Runner]:
    with tempfile.TemporaryFile() as file:
        subject.write(file)
        with closing(Launcher(_preloads(subject, machine["compile"]))) as launcher:
            yield Runner(launcher, file, machine)


def _preloads(subject: Subject, compiles: bool) -> list[str]:
    """From the least likely to start CUDA to the most, since the server drops all from the first that does."""
    names = ["torch", "thinbit.train.sweep.trial", "torch._dynamo", *subject.modules()]
    if team.place()[1] > 1:
        names.append("torch.distributed.fsdp")
    if compiles:  # the two keys are digests of whole libraries, which take seconds
        names += ["torch._inductor.codecache:torch_key", "torch._inductor.runtime.triton_compat:triton_key"]
        names += ["torch._inductor.compile_fx"]
    return names
