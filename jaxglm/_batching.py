"""Walking through a batch in blocks: from a pool of threads, or inside a traced program."""

import os
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxglm._devices import local_devices
from jaxglm._precision import host_scope
lazy from jaxglm._progress import progress

_CACHED_ENTRIES = 2**16  # rows times fits in one piece of a sweep, for a CPU's cache
# XLA shares each operation of a single fit between threads, which short pieces do not repay.
_SINGLE_ENTRIES = 2**19
_BLOCK_ENTRIES = 2**20  # any array of a block has at most twice this many entries
_LIVE_ARRAYS = 32  # more than a block holds at once
_HEAVY_ENTRIES = 96  # what a search for theta costs, in rows, however few there are
_MAX_THREADS = 32
_DEVICE_THREADS = 3  # one block runs while another is copied in and another out
_LANES = 64  # enough fits for a matrix product to run near full speed


class Blocking(NamedTuple):
    lanes: int  # fits per block
    chunk: int  # rows per piece of a sweep


def power_of_two(at_least: int) -> int:
    return 1 << max(at_least - 1, 0).bit_length()


def blocking(n: int, q: int, count: int, heavy: bool = False) -> Blocking:
    """Sizes for `count` fits of n rows and q coefficients; powers of two, to be compiled seldom.

    `heavy` fits hold twice as many arrays at once.
    """
    piece, block = _capacity()
    entries = max(n, q * q, _HEAVY_ENTRIES * heavy)
    lanes = power_of_two(max(_LANES // (1 + heavy), piece // 2 // entries))
    lanes = min(lanes, power_of_two(block // entries), max(power_of_two(count), 4))
    piece = max(piece, _SINGLE_ENTRIES) if count == 1 else piece
    return Blocking(lanes, max(256, piece // max(lanes, q)))


def _capacity() -> tuple[int, int]:
    """The entries in a piece of a sweep and in a block: by a CPU's cache, or a GPU's memory."""
    memory = (local_devices()[0].memory_stats() or {}).get("bytes_limit", 0)
    entries = memory // (8 * _LIVE_ARRAYS * 2 * _DEVICE_THREADS)  # lanes round up, by 2 at most
    return max(entries, _CACHED_ENTRIES), max(entries, _BLOCK_ENTRIES)


def lanes_with_own_X(n: int, q: int) -> int:
    """Fits per block if each has a matrix of its own."""
    return max(1, 2 * _capacity()[0] // (n * q))


def repair_lanes(n: int, q: int) -> int:
    """Fits per block in the second pass, where few are needed and each may copy X."""
    return min(_capacity()[0] // 1024, power_of_two(2 * _capacity()[0] // (n * q)))


def map_blocks[T](f: Callable[[np.ndarray], T], indices: np.ndarray, lanes: int) -> T:
    """Call `f` on blocks of `lanes` indices, and join its results as NumPy arrays.

    The last block is filled up with repeats, so that all have one shape. XLA spreads a block badly
    over a CPU's cores, so several run at once, and as many again are being copied in or out.
    """
    joined: list[Any] = []
    lock = threading.Lock()

    def run(start: int) -> int:
        size = min(lanes, len(indices) - start)
        with host_scope():
            block = jax.tree.map(np.asarray, f(np.resize(indices[start : start + size], lanes)))
        with lock:
            if not joined:
                shape = (len(indices),)
                joined.append(jax.tree.map(lambda x: np.empty(shape + x.shape[1:], x.dtype), block))
        for whole, part in zip(jax.tree.leaves(joined), jax.tree.leaves(block), strict=True):
            whole[start : start + size] = part[:size]
        return size

    starts = range(0, len(indices), lanes)
    if len(starts) == 1:
        run(0)
    else:
        on_cpu = local_devices()[0].platform == "cpu"
        threads = min(2 * (os.process_cpu_count() or 1), _MAX_THREADS)
        pool = ThreadPoolExecutor(threads if on_cpu else _DEVICE_THREADS)
        try:
            with progress(total=len(indices), unit=" fits") as bar:
                for size in pool.map(run, starts):
                    bar.update(size)
        finally:
            pool.shutdown(cancel_futures=True)  # so that Ctrl-C waits for the running blocks only
    return joined[0]


def scan_blocks[T](f: Callable[[Any], T], count: int, lanes: int) -> T:
    """`map_blocks` over `range(count)`, as part of a JAX program."""
    if count <= lanes:
        return f(slice(None))
    indices = jnp.arange(-(-count // lanes) * lanes).reshape(-1, lanes)
    blocks = lax.map(f, jnp.minimum(indices, count - 1))
    return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:])[:count], blocks)
