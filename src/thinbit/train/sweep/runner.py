"""Runs the sweep's tasks in children: on rank 0 alone, or on every rank at once."""

import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import asdict, replace
from typing import Any

from thinbit.compat.compiler import DYNAMO_MODULE, INDUCTOR_PRELOADS
from thinbit.errors import ThinbitError
from thinbit.train.sweep import ranks
from thinbit.train.sweep.device import precompile_slots
from thinbit.train.sweep.processes import POLL_SECONDS, Launcher, Outcome
from thinbit.train.sweep.results import Point, Status
from thinbit.train.sweep.subject import Subject

TASKS = "thinbit.train.sweep.trial"
FAREWELL_SECONDS = 10.0


class Runner:
    def __init__(self, launcher: Launcher, machine: dict[str, Any]) -> None:
        """`machine` is an argument of every task."""
        self.launcher = launcher
        self.machine = machine
        self.mailbox = ranks.Mailbox()

    def alone(self, task: str, seconds: float, **arguments: Any) -> Outcome:
        return self.launcher.run(task, {"machine": self.machine, **arguments}, seconds)

    def trial(self, point: Point, seconds: float) -> Outcome:
        self.mailbox.send_order(trial=[point, seconds])
        outcomes = [self._trial(point, seconds), *(Outcome(**answer) for answer in self.mailbox.answers())]
        rank, worst = min(enumerate(outcomes), key=lambda pair: list(Status).index(Status(pair[1].status)))
        if worst.status == Status.OK:
            peak = max(outcome.values["peak_bytes"] for outcome in outcomes)
            return replace(worst, values=worst.values | {"peak_bytes": peak})
        if len(outcomes) == 1:
            return worst
        return replace(worst, reason=f"rank {rank}: {worst.reason}" if worst.reason else f"rank {rank}")

    def precompile(self, needs: Sequence[tuple[Point, float]], room: float, seconds: float) -> None:
        """Compiles for several points at once, as far as the cores go and the bytes that each needs fit in `room`."""
        self.mailbox.send_order(precompile=[needs, room, seconds])
        self._precompile(needs, room, seconds)
        self.mailbox.answers(seconds + ranks.ANSWER_SECONDS)

    def follow(self) -> Any:
        """What every rank but 0 does. Returns the results that rank 0 ends with."""
        while True:
            match self.mailbox.next_order():
                case {"trial": arguments}:
                    self.mailbox.answer(asdict(self._trial(*arguments)))
                case {"precompile": arguments}:
                    self._precompile(*arguments)
                    self.mailbox.answer(None)
                case farewell:
                    self.mailbox.answer(None)
                    if "error" in farewell:
                        raise ranks.LeaderError(farewell["error"])
                    return farewell["results"]

    def dismiss(self, **farewell: Any) -> None:
        with suppress(ThinbitError):  # ranks that are gone need no dismissal
            self.mailbox.cancel()
            self.mailbox.send_order(**farewell)
            self.mailbox.answers(FAREWELL_SECONDS)

    def _trial(self, point: Point, seconds: float) -> Outcome:
        self.launcher.ready(ranks.ANSWER_SECONDS)
        arguments = {"machine": self.machine, "point": point, "group": self.mailbox.group}
        outcome = self.launcher.run(f"{TASKS}:measure", arguments, seconds, self.mailbox.is_cancelled)
        if outcome.status != Status.OK:
            self.mailbox.cancel()
        return outcome

    def _precompile(self, needs: Sequence[tuple[Point, float]], room: float, seconds: float) -> None:
        """How a child ends does not matter: its trial compiles what is missing, and reports any error."""
        deadline = time.monotonic() + seconds
        rank, count = ranks.local_rank_and_size()
        waiting, slots = list(needs[rank::count]), precompile_slots()
        running: dict[int, float] = {}
        while (waiting or running) and self.launcher.ready(seconds) and time.monotonic() < deadline:
            for point, need in list(waiting):
                if not running or (len(running) < slots and sum(running.values()) + need <= room):
                    pid = self.launcher.start(f"{TASKS}:precompile", {"machine": self.machine, "point": point})
                    running[pid] = need
                    waiting.remove((point, need))
            time.sleep(POLL_SECONDS)
            running = {pid: need for pid, need in running.items() if self.launcher.exit_code(pid) is None}
        for pid in running:
            self.launcher.kill(pid)


@contextmanager
def running(subject: Subject, machine: dict[str, Any]) -> Iterator[Runner]:
    # From the least likely to initialize CUDA to the most, since the server drops all from the first that does.
    preloads = ["torch", TASKS, f"{__package__}.processes", DYNAMO_MODULE, *subject.modules()]
    if ranks.rank_and_size()[1] > 1:
        preloads.append("torch.distributed.fsdp")
    if machine["compile"]:
        preloads += INDUCTOR_PRELOADS
    with closing(Launcher(preloads)) as launcher:
        launcher.set_subject(subject)
        yield Runner(launcher, machine)
