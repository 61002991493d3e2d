"""Ctrl-C while a first compile is importing."""

import contextlib
import importlib
import signal
import sys
import time

import pytest
import torch

from gpuload import transforms as T
from gpuload.runtime import interrupts

INTERRUPTED = "import signal; signal.raise_signal(signal.SIGINT); whole = True"


@pytest.mark.parametrize("then", ["ends", "goes_on", "swallows_it"])
def test_ctrl_c_lets_an_import_finish_and_then_stops_the_compile(tmp_path, monkeypatch, then):
    name = f"compiler_that_{then}"
    (tmp_path / f"{name}.py").write_text(INTERRUPTED)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(interrupts, "_RETRY_SECONDS", 60 if then == "ends" else 0.05)
    finished = []

    def backend(graph, _):
        if name not in sys.modules:
            importlib.import_module(name)
            with contextlib.suppress(KeyboardInterrupt if then == "swallows_it" else ()):
                for _ in range(0 if then == "ends" else 1000):
                    time.sleep(0.05)
                finished.append(then)
        return graph

    double, images = T.compile(T.random_gain((2.0, 2.0)), backend=backend), torch.rand(2, 1, 4, 4)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            double(images)
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    finally:
        signal.signal(signal.SIGINT, previous)
    assert sys.modules[name].whole
    assert bool(finished) == (then == "ends")
    torch.testing.assert_close(double(images), 2 * images)
