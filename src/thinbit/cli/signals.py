"""Makes Ctrl-C, SIGTERM and a closed terminal all raise KeyboardInterrupt, at a place that can clean up."""

import _thread
import signal
import sys
import threading
from types import FrameType

RETRY_SECONDS = 0.02


def install() -> None:
    for name in ("SIGINT", "SIGTERM", "SIGHUP"):
        number = getattr(signal, name, None)
        if number is not None and signal.getsignal(number) is not signal.SIG_IGN:  # as under nohup
            signal.signal(number, _interrupt)
    report = sys.unraisablehook

    def retry_if_dropped(dropped: "sys.UnraisableHookArgs") -> None:
        """Python only prints what a finalizer raises, and goes on."""
        if isinstance(dropped.exc_value, KeyboardInterrupt) and dropped.exc_value.args:
            _retry(dropped.exc_value.args[0])
        else:
            report(dropped)

    sys.unraisablehook = retry_if_dropped


def _interrupt(number: int, frame: FrameType | None) -> None:
    """Waits for an import to end: torch and numpy swallow an interrupt there, or turn it into another error."""
    while frame is not None and not frame.f_code.co_filename.startswith("<frozen importlib"):
        frame = frame.f_back
    if frame is None:
        raise KeyboardInterrupt(number)
    _retry(number)


def _retry(number: int) -> None:
    again = threading.Timer(RETRY_SECONDS, _thread.interrupt_main, [number])
    again.daemon = True
    again.start()
