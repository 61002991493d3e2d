"""Keep Ctrl-C out of imports. A package that was half imported stays broken in that process."""

import _thread
import contextlib
import inspect
import signal
import threading
import traceback
from collections.abc import Iterator
from types import FrameType

_RETRY_SECONDS = 0.05


def _import_depth(frame: FrameType | None) -> int:
    files = [each.f_code.co_filename for each, _ in traceback.walk_stack(frame)]
    return files.count("<frozen importlib._bootstrap>")


@contextlib.contextmanager
def finishing_imports() -> Iterator[None]:
    """Within this block, Ctrl-C takes effect only once an import that is under way has ended."""
    previous = signal.getsignal(signal.SIGINT)
    if not callable(previous) or threading.current_thread() is not threading.main_thread():
        yield
        return
    outer_depth = _import_depth(inspect.currentframe())  # the caller may itself be imported
    retry: threading.Timer | None = None
    raised: list[BaseException] = []

    def handle(number: int, frame: FrameType | None) -> None:
        nonlocal retry
        if retry is not None:
            retry.cancel()
            retry = None
        if _import_depth(frame) > outer_depth:
            retry = threading.Timer(_RETRY_SECONDS, _thread.interrupt_main)
            retry.start()
            return
        try:
            previous(number, frame)
        except BaseException as interrupt:
            raised.append(interrupt)
            raise

    signal.signal(signal.SIGINT, handle)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)
        if retry is not None:
            handle(signal.SIGINT, inspect.currentframe())
        if raised:  # the block may have swallowed it, or turned it into another error
            raise raised.pop()
