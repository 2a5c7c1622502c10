"""The progress bar of a long run."""

import sys
import threading
from collections.abc import Iterable
from typing import Any

from tqdm import tqdm

_DELAY = 2  # seconds; a shorter run needs no bar


class _Bar(tqdm):
    monitor_interval = 0  # which would leave a thread behind


# tqdm's own lock comes from multiprocessing, and making it fixes the start method for good.
_Bar.set_lock(threading.RLock())


def progress(steps: Iterable[Any] | None = None, **options: Any) -> Any:
    """A progress bar that appears only in a terminal or a notebook."""
    silent = False if "ipykernel" in sys.modules else None
    return _Bar(steps, delay=_DELAY, leave=False, disable=silent, **options)
