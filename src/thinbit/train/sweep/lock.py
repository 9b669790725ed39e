"""Keeping a second run out of an output folder."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from thinbit.errors import ThinbitError, first_line

LOCK = ".tune_results.lock"


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """The lock ends with the process, so the file that a killed run leaves is harmless. No empty new folder stays."""
    made = [path for path in (folder, *folder.parents) if not path.exists()]
    try:
        descriptor = _acquire(folder)
    except BlockingIOError as error:
        raise ThinbitError(f"{folder}: another train-tune is using it. Wait, or choose another output.") from error
    except OSError as error:
        raise ThinbitError(f"{folder}: cannot be written ({first_line(error)}). Choose another.") from error
    try:
        yield
    finally:
        with suppress(OSError):
            (folder / LOCK).unlink()
        os.close(descriptor)
        with suppress(OSError):
            for path in made:
                path.rmdir()


def _acquire(folder: Path) -> int:
    import fcntl

    while True:
        folder.mkdir(parents=True, exist_ok=True)
        with ExitStack() as stack:
            descriptor = os.open(folder / LOCK, os.O_RDWR | os.O_CREAT, 0o666)
            stack.callback(os.close, descriptor)
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise
            except OSError:  # some cluster file systems have no locks, and one run there must still work
                stack.pop_all()
                return descriptor
            with suppress(FileNotFoundError):  # its last owner may have removed the file since we opened it
                if os.path.samestat(os.fstat(descriptor), (folder / LOCK).stat()):
                    stack.pop_all()
                    return descriptor
