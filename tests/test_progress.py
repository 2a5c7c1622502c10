"""Long batches show a progress bar to a person only, and stop on Ctrl-C."""

import io
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tqdm.std

from jaxglm import _batching


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture
def shown(monkeypatch):
    """What a batch writes to a stream, by a clock that moves `tick` seconds at each reading."""

    def written(stream, tick):
        readings = iter(range(10**6))
        monkeypatch.setattr(tqdm.std, "time", lambda: tick * next(readings))
        monkeypatch.setattr(tqdm.std.tqdm, "monitor_interval", 0)
        monkeypatch.setattr(sys, "stderr", stream)
        doubled = _batching.map_blocks(lambda at: 2 * at, np.arange(30), 4)
        assert doubled.tolist() == list(range(0, 60, 2))
        return stream.getvalue()

    return written


def test_a_long_run_shows_on_a_terminal(shown):
    assert "/30" in shown(Terminal(), tick=5)


def test_a_long_run_shows_in_a_notebook(shown, monkeypatch):
    monkeypatch.setitem(sys.modules, "ipykernel", None)
    assert "/30" in shown(io.StringIO(), tick=5)


def test_a_long_run_is_silent_in_a_log(shown):
    assert shown(io.StringIO(), tick=5) == ""


def test_a_short_run_is_silent(shown):
    assert shown(Terminal(), tick=0.01) == ""


def test_an_interrupt_cancels_the_blocks_that_have_not_started(monkeypatch):
    cancelled, started = threading.Event(), []

    class Pool(ThreadPoolExecutor):
        """Two threads, whose running blocks are held until the caller has given up."""

        def __init__(self, *args, **options):
            super().__init__(2)

        def shutdown(self, wait=True, *, cancel_futures=False):
            super().shutdown(wait=False, cancel_futures=cancel_futures)
            cancelled.set()
            super().shutdown(wait)

    def block(at):
        started.append(at[0])
        if at[0] > 0:
            cancelled.wait(30)
        return at

    def interrupt(bar, size):
        raise KeyboardInterrupt  # in the caller's thread, as Ctrl-C is

    monkeypatch.setattr(_batching, "ThreadPoolExecutor", Pool)
    monkeypatch.setattr(tqdm.std.tqdm, "update", interrupt)
    with pytest.raises(KeyboardInterrupt):
        _batching.map_blocks(block, np.arange(400), 4)
    assert 1 <= len(started) <= 3
