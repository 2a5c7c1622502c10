"""How time and memory grow. Usage: python -m benchmarks.scale  (Linux; it writes 4 GB to disk)

Memory is the peak of what the process has allocated, which leaves out the pages of a mapped file.
"""

import multiprocessing
import re
import tempfile
import threading
import time
from pathlib import Path

import numpy as np

import jaxglm
from benchmarks.harness import duration


def mapped(folder, shape, dtype, draw):
    values = np.lib.format.open_memmap(Path(folder, "values.npy"), "w+", dtype, shape)
    for part in np.array_split(values, 200):
        part[:] = draw(part.shape)
    values.flush()
    return np.load(values.filename, mmap_mode="r")


def responses(folder, rng, count):
    X, Y = (
        rng.normal(size=(2_000, 10)),
        mapped(folder, (2_000, count), float, lambda s: rng.poisson(2, s)),
    )
    return lambda: jaxglm.fit(X, Y, "poisson")


def candidates(folder, rng, count):
    X, y = rng.normal(size=(5_000, 10)), rng.integers(2, size=5_000)
    G = mapped(folder, (5_000, count), np.int8, lambda s: rng.integers(3, size=s, dtype=np.int8))
    return lambda: jaxglm.screen(X, y, G, "binomial", test="score")


def rows(folder, rng, count):
    X = mapped(folder, (count, 50), float, rng.random)
    y = rng.poisson(np.exp(X @ rng.normal(0, 0.2, 50)))
    return lambda: jaxglm.fit(X, y, "poisson")


def measure(case, count):
    with tempfile.TemporaryDirectory() as folder:
        call, peak, done = case(folder, np.random.default_rng(0), count), [0], threading.Event()

        def watch():
            while not done.wait(0.02):
                status = Path("/proc/self/status").read_text()
                peak.append(int(re.search(r"RssAnon:\s*(\d+)", status)[1]))

        threading.Thread(target=watch).start()
        call()
        start = time.perf_counter()
        call()
        seconds = time.perf_counter() - start
        done.set()
        size = Path(folder, "values.npy").stat().st_size / 1e9
    times = f"{duration(seconds)} | {seconds / count * 1e6:.3g} us"
    print(f"| {count:,} {case.__name__} | {size:.1f} GB | {times} | {max(peak) / 1024:.0f} MB |")


if __name__ == "__main__":
    print(
        "| Job | Mapped file | Time | Each | Peak memory |\n| --- | --- | --- | --- | --- |",
        flush=True,
    )
    sizes = {responses: (10_000, 100_000, 250_000), candidates: (800_000,), rows: (10**6, 10**7)}
    for case, counts in sizes.items():
        for count in counts:
            process = multiprocessing.get_context("spawn").Process(
                target=measure, args=(case, count)
            )
            process.start()
            process.join()
