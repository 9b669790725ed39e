"""Under torchrun, rank 0 leads the sweep and the other ranks run its orders.

They talk through torchrun's key-value store and never through a collective, which would hang when a rank fails. Only
the children of one trial form a process group, and it ends with them.
"""

import json
import math
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import HashStore, PrefixStore, TCPStore  # type: ignore[attr-defined]
from torch.distributed.rendezvous import rendezvous

from thinbit.errors import ThinbitError, explained

POLL_SECONDS = 0.02
ANSWER_SECONDS = 300.0
"""How long a rank may take to answer, beyond the time that its order allows."""
STORE_TIMEOUT = timedelta(seconds=ANSWER_SECONDS)
_store_errors = partial(explained, "torchrun: its store cannot be reached", "Start again.", RuntimeError, ValueError)


class LeaderError(ThinbitError):
    """Rank 0 ended the sweep with an error, which it reports itself."""


def rank_and_size() -> tuple[int, int]:
    if all(name in os.environ for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")):
        return int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    return 0, 1


def local_rank_and_size() -> tuple[int, int]:
    """Among the processes of this machine."""
    if rank_and_size()[1] == 1:
        return 0, 1
    return int(os.environ.get("LOCAL_RANK", 0)), int(os.environ.get("LOCAL_WORLD_SIZE", 1))


class Mailbox:
    """Rank 0's orders and the others' answers. Without torchrun, nobody else reads it."""

    def __init__(self) -> None:
        self.rank, self.size = rank_and_size()
        self.turn = 0
        with _store_errors():
            self.store = next(rendezvous("env://", timeout=STORE_TIMEOUT))[0] if self.size > 1 else HashStore()
            # The store outlives a call, and a restart of the ranks.
            prefix = f"thinbit/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
            self.prefix = f"{prefix}/{self.store.add(f'{prefix}/calls/{self.rank}', 1)}"

    @property
    def group(self) -> str | None:
        """The key under which the children of the current order meet."""
        return self._key("group") if self.size > 1 else None

    def send_order(self, **order: Any) -> None:
        self.turn += 1
        self._put("order", order)

    def next_order(self) -> Any:
        self.turn += 1
        return self._get("order", math.inf)

    def answer(self, content: object) -> None:
        self._put(f"answer/{self.rank}", content)

    def answers(self, seconds: float = ANSWER_SECONDS) -> list[Any]:
        """From rank 1 on."""
        return [self._get(f"answer/{rank}", seconds) for rank in range(1, self.size)]

    def cancel(self) -> None:
        """Stops the current order on every rank."""
        self._put("cancelled", True)

    def is_cancelled(self) -> bool:
        return self._has("cancelled")

    def _key(self, name: str) -> str:
        return f"{self.prefix}/{self.turn}/{name}"

    def _put(self, name: str, content: object) -> None:
        with _store_errors():
            self.store.set(self._key(name), json.dumps(content))

    def _has(self, name: str) -> bool:
        with _store_errors():
            return bool(self.store.check([self._key(name)]))

    def _get(self, name: str, seconds: float) -> Any:
        """Polls, since Ctrl-C cannot interrupt the store's own wait."""
        deadline = time.monotonic() + seconds
        while not self._has(name):
            if time.monotonic() > deadline:
                raise ThinbitError("torchrun: a rank has stopped answering. Start all ranks again to resume.")
            time.sleep(POLL_SECONDS)
        with _store_errors():
            return json.loads(self.store.get(self._key(name)))


@contextmanager
def process_group(group: str | None, device: torch.device) -> Iterator[None]:
    """Joins a child to those of the other ranks."""
    if group is None:
        yield
        return
    rank, size = rank_and_size()
    address, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    store = PrefixStore(group, TCPStore(address, port, timeout=STORE_TIMEOUT))
    backend, gpu = ("nccl", device) if device.type == "cuda" else ("gloo", None)
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, device_id=gpu)
    yield
    # A child that left early would break the last collective of a slower one.
    store.set(f"done/{rank}", "")
    store.wait([f"done/{other}" for other in range(size)])
