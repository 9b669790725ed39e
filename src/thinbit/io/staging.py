"""Replacing a folder's content so that a failure, or a killed process, leaves a whole checkpoint.

A save works in a hidden folder, on which it holds a lock. The content is written to `new`, and the earlier one moves to
`old`. Usually those are two renames of whole folders. Where the folder itself must stay, its entries move one by one,
and `new` is renamed to `ready` once the earlier ones are all out.
"""

import fnmatch
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from thinbit.files import STAGING_PREFIX, flush

LITTER = (".DS_Store", "._*", "Thumbs.db", "desktop.ini", ".directory")
"""What file managers leave in any folder."""
KEPT = (*LITTER, "lost+found", ".git", ".gitattributes", ".gitignore", ".gitkeep", ".cache", f"{STAGING_PREFIX}*")
"""Entries of an output folder that are no part of a checkpoint, and stay where they are."""
LOCK, TARGET = "lock", "target"


def matches(name: str, patterns: tuple[str, ...]) -> bool:
    return any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns)


@contextmanager
def replacing_folder(path: Path) -> Iterator[Path]:
    """Yields an empty folder. If the block ends well, its content replaces that of `path`. Raises OSError."""
    path = path.resolve()
    recover(path)
    # A mount point cannot be renamed, and renaming the working directory would strand the user's shell.
    stays = path.is_dir() and (path.is_mount() or path == Path.cwd() or not os.access(path.parent, os.W_OK))
    by_entry = stays or (path.is_dir() and any(matches(entry.name, KEPT) for entry in path.iterdir()))
    work = (path if by_entry else path.parent) / (STAGING_PREFIX + uuid.uuid4().hex)
    new, old, ready = work / "new", work / "old", work / "ready"
    lock, moves = FileLock(work / LOCK), list[tuple[Path, Path]]()
    made = [parent for parent in path.parents if not parent.exists()]
    try:
        new.mkdir(parents=True)
        lock.acquire()
        (work / TARGET).write_bytes(b"" if by_entry else os.fsencode(path.name))
        if path.is_dir():
            shutil.copymode(path, new)
        yield new
        for file in filter(Path.is_file, new.rglob("*")):
            flush(file)
        if by_entry:
            old.mkdir()
            moves = [(entry, old / entry.name) for entry in path.iterdir() if not matches(entry.name, KEPT)]
            moves += [(new, ready), *((ready / entry.name, path / entry.name) for entry in new.iterdir())]
        else:
            moves = [(path, old), (new, path)] if path.exists() else [(new, path)]
        for source, target in moves:
            source.rename(target)
    except BaseException:
        # What is on disk says which moves happened: Ctrl-C can come between a move and any record of it.
        for source, target in reversed(moves):
            if target.exists() and not source.exists() and source.parent.exists():
                target.rename(source)
        _remove(work)  # not reached if moving back failed: `old` is then the only copy
        with suppress(OSError):
            for parent in made:
                parent.rmdir()
        raise
    else:
        _remove(work)
    finally:
        lock.release()


def recover(path: Path) -> None:
    """Makes `path` whole after a save to it was killed, and deletes that save's leftovers. Raises OSError."""
    path = path.resolve()
    for place, target in ((path.parent, os.fsencode(path.name)), (path, b"")):
        for work in place.glob(f"{STAGING_PREFIX}*"):
            links = any((work / name).is_symlink() for name in ("", "old", "ready", LOCK))
            with suppress(FileNotFoundError, NotADirectoryError, TimeoutError):  # another save ended, or still runs
                if not links and (work / TARGET).read_bytes() == target:
                    with FileLock(work / LOCK, timeout=0):
                        _restore(work, path)
                        _remove(work)


def _restore(work: Path, path: Path) -> None:
    old, ready = work / "old", work / "ready"
    whole = ready if ready.is_dir() else old
    if work.parent == path and whole.is_dir():
        for entry in whole.iterdir():
            if not os.path.lexists(path / entry.name):
                entry.rename(path / entry.name)
    elif old.is_dir() and not path.exists():
        old.rename(path)


def _remove(work: Path) -> None:
    """`old` goes before `ready`, so that a part of it is never moved back."""
    for folder in (work / "old", work):
        shutil.rmtree(folder, ignore_errors=True)
