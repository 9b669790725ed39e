"""tune_results.json: written after every trial, and read to resume."""

import errno
import hashlib
import json
import math
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import filelock

from thinbit.errors import ThinbitError, check_version, explained, first_line
from thinbit.files import StrPath, as_path, check_writable, json_bytes, read_json, write_together
from thinbit.train.sweep.plot import plot
from thinbit.train.sweep.results import Results, Status, Trial, with_tuples

FORMAT, VERSION = "thinbit-train-tune", 1
RESULTS, PLOT = "tune_results.json", "tune_results.png"
LOCK = ".tune_results.lock"
ROWS = ("trials", "other_trials", "retries")
CHECKED = ("key", "peak", "products", *ROWS)
"""What a later run trusts."""
OWN_VERSION = ("thinbit", "training code")
"""Entries of the key that an upgrade changes. The rows still resume, with a note."""
MEMORY_DRIFT, FLOPS_DRIFT = 1.02, 0.01
START_OVER = "Choose another output, or pass fresh=True to replace it."


class Store:
    """Without a folder, it keeps nothing."""

    def __init__(self, folder: Path | None, *, fresh: bool) -> None:
        self.folder = folder
        self.earlier: dict[str, Any] | None = None
        self.trials: list[Trial] = []
        if self.folder is not None:
            for path in (self.folder / RESULTS, self.folder / PLOT):
                if path.is_dir():
                    raise ThinbitError(f"{path}: is a folder. Choose another output.")
            if not fresh and (self.folder / RESULTS).exists():
                self.earlier = _read(self.folder / RESULTS)
            elif not fresh and (self.folder / PLOT).exists():
                raise ThinbitError(f"{self.folder / PLOT}: exists, with no {RESULTS} beside it. {START_OVER}")

    def resume(self, results: Results) -> list[Trial]:
        """The stored trials that still hold. An error, a hang or a kill may have passed, and memory come free."""
        if self.earlier is None:
            return []
        then, now = self.earlier["key"], results.survey["key"]
        differing = [name for name in now if then.get(name) != now[name]]
        changed = [name for name in differing if name not in OWN_VERSION] or _changed_flops(self.earlier, results)
        if changed:
            raise ThinbitError(f"{self.folder}/{RESULTS}: its trials differ in {', '.join(changed)}. {START_OVER}")
        if differing:
            results.notes.append("Another version of thinbit timed the earlier rows. A fresh run times them again.")
        if self.earlier["peak"]["source"] == results.survey["peak"]["source"] == "measured":
            results.survey["peak"] = self.earlier["peak"]  # so that a stored row keeps its MFU
        stored = {name: [Trial(**with_tuples(row)) for row in self.earlier[name]] for name in ROWS}
        # The first files had no such entry, and nothing that marks a killed trial.
        room = results.survey["available_bytes"] / MEMORY_DRIFT if "training code" in then else math.inf
        self.trials = [
            results.rated(trial)
            for trial in stored["trials"] + stored["other_trials"]
            if trial.ok or (trial.status == Status.OUT_OF_MEMORY and (trial.available_bytes or 0) >= room)
        ]
        results.retries = [results.rated(trial) for trial in stored["retries"]]
        results.products = self.earlier["products"]
        return self.trials

    def save(self, results: Results, *, with_plot: bool) -> None:
        """Stored trials that this run has not reached, or that lie outside its grid, are kept. An older plot is not."""
        if self.folder is None:
            return
        done = {trial.point for trial in results.trials}
        content = document(results, [trial for trial in self.trials if trial.point not in done])
        files = {self.folder / RESULTS: json_bytes(content)}
        if with_plot:
            files[self.folder / PLOT] = plot(results)
        with explained(f"{self.folder}: cannot be written", "Choose another.", OSError):
            self.folder.mkdir(parents=True, exist_ok=True)
            write_together(files)
            if not with_plot:
                (self.folder / PLOT).resolve().unlink(missing_ok=True)


@contextmanager
def opened(out: StrPath | None, *, fresh: bool) -> Iterator[Store]:
    """No other run can open the same folder meanwhile."""
    if out is None:
        yield Store(None, fresh=fresh)
        return
    folder = as_path(out)
    check_writable(folder)
    with ExitStack() as stack:
        for new in reversed([path for path in (folder, *folder.parents) if not path.exists()]):
            stack.callback(_remove_if_empty, new)
        try:
            folder.mkdir(parents=True, exist_ok=True)
            # Some cluster file systems have no locks, and one run there must still work.
            with suppress(NotImplementedError):
                stack.enter_context(filelock.FileLock(folder / LOCK, timeout=0))
        except filelock.Timeout as error:
            raise ThinbitError(f"{folder}: another train-tune is using it. Wait, or choose another output.") from error
        except OSError as error:
            if error.errno not in (errno.ENOLCK, errno.EOPNOTSUPP):
                raise ThinbitError(f"{folder}: cannot be written ({first_line(error)}). Choose another.") from error
        stack.callback((folder / LOCK).unlink, missing_ok=True)
        yield Store(folder, fresh=fresh)


def document(results: Results, others: list[Trial]) -> dict[str, Any]:
    content = {"format": FORMAT, "version": VERSION, **results.to_dict(), "other_trials": list(map(asdict, others))}
    plain: dict[str, Any] = json.loads(json_bytes(content))
    return plain | {"checksum": _checksum(plain)}


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()


def _changed_flops(earlier: Mapping[str, Any], results: Results) -> list[str]:
    """They show a change that no digest sees, such as one in a file that the step reads."""
    batches = earlier.get("settings", {}).get("micro_batches", [])
    if results.survey["model"]["own_step"] and batches[:1] != [results.settings.micro_batches[0]]:
        return []  # the two were counted at different micro-batches, and a token's share may depend on that
    return [
        f"FLOPs at context {context}"
        for context, then in earlier.get("arithmetic", {}).items()
        if (now := results.flops(int(context))) is not None
        and not math.isclose(now, then["weight_flops"] + then["attention_flops"], rel_tol=FLOPS_DRIFT)
    ]


def _read(path: Path) -> dict[str, Any]:
    try:
        content = read_json(path)
    except ThinbitError as error:
        raise ThinbitError(f"{path}: cannot be read ({first_line(error.__cause__ or error)}). {START_OVER}") from error
    if not isinstance(content, dict) or content.get("format") != FORMAT:
        raise ThinbitError(f"{path}: was not written by train-tune. {START_OVER}")
    check_version(path, content.get("version"), VERSION)
    if content.get("checksum") != _checksum(content):
        raise ThinbitError(f"{path}: is damaged, or its trials were edited. {START_OVER}")
    return content


def _checksum(content: Mapping[str, Any]) -> str:
    return hashlib.sha256(json.dumps([content.get(name) for name in CHECKED], sort_keys=True).encode()).hexdigest()[:20]
