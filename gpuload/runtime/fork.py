"""Repair state after `fork`. A child inherits locks, but not the threads that held them."""

import os
from collections.abc import Callable


def after_fork(function: Callable[[], object]) -> None:
    """Call `function` in each forked child. It also works as a decorator."""
    if hasattr(os, "register_at_fork"):  # Windows has no fork
        os.register_at_fork(after_in_child=function)


def before_fork(function: Callable[[], object]) -> None:
    """Call `function` in the thread that is about to fork. It also works as a decorator."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=function)
