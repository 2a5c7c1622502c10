"""Timing several contenders on one job, each in its own process, in alternating rounds."""

import multiprocessing
import os
import resource
import sys
import time
import warnings
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

ROUNDS = 5
AGREEMENT = 1e-3  # a peer whose answer is further from ours is not credited with its time
THREAD_LIMITS = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "RAYON_NUM_THREADS")
CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()


class Contender(NamedTuple):
    """`prepare(job)` builds the inputs, and returns the call to time; None if it cannot do the job.

    The call returns a dict of NumPy arrays with one row per unit of work done, such as a fit.
    """

    name: str
    prepare: Callable
    loops: bool = False  # runs on one thread, and is credited with perfect use of all cores


class Suite(NamedTuple):
    title: str
    jobs: list
    ours: Contender
    peers: list[Contender]


class Timing(NamedTuple):
    seconds: float  # per unit, warm
    first: float  # how much longer the first call took
    megabytes: float
    answer: dict


def _serve(contender, job, pipe):
    warnings.simplefilter("ignore")
    try:
        call = contender.prepare(job)
    except ImportError:
        call = None
    pipe.send(call is not None)
    while call is not None and pipe.recv():
        start = time.perf_counter()
        answer = call()
        seconds = time.perf_counter() - start
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        units = len(next(iter(answer.values())))
        sample = {name: values[:16] for name, values in answer.items()}
        pipe.send((seconds, units, peak / 2 ** (20 if sys.platform == "darwin" else 10), sample))


def _launch(contender, job):
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    saved = dict(os.environ)
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # the processes share one GPU
    os.environ.update(dict.fromkeys(THREAD_LIMITS, "1") if contender.loops else {})
    context.Process(target=_serve, args=(contender, job, theirs), daemon=True).start()
    os.environ.clear()
    os.environ.update(saved)
    theirs.close()
    return ours if ours.recv() else None


def race(contenders, job):
    """The best time of each contender. Alternating them spreads a busy spell over all alike."""
    pipes = {c: pipe for c in contenders if (pipe := _launch(c, job))}
    runs = {contender: [] for contender in pipes}
    for _ in range(1 + ROUNDS):
        for contender, pipe in pipes.items():
            pipe.send(True)
            runs[contender].append(pipe.recv())
            time.sleep(0.15)  # for BLAS threads to stop spinning
    for pipe in pipes.values():
        pipe.send(False)
    timings = {}
    for contender, (first, *rest) in runs.items():
        best = min(run[0] for run in rest)
        _, units, megabytes, answer = rest[-1]
        credit = CORES if contender.loops else 1
        timings[contender.name] = Timing(best / units / credit, first[0] - best, megabytes, answer)
    return timings


def disagreement(ours, theirs):
    """The largest difference, relative to our standard errors if there are any."""
    worst = 0.0
    for name in ours.keys() & theirs.keys():
        rows = min(len(ours[name]), len(theirs[name]))
        scale = ours["se"] if "se" in ours else np.abs(ours[name]).max(keepdims=True)
        difference = np.abs(ours[name][:rows] - theirs[name][:rows]) / scale[:rows]
        worst = max(worst, np.nanmax(difference))
    return worst


def duration(seconds):
    for unit, size in (("s", 1), ("ms", 1e-3), ("us", 1e-6)):
        if seconds >= size or unit == "us":
            return f"{seconds / size:.3g} {unit}"


def report(suite):
    """Run a suite, and print a Markdown table of ratios followed by every measurement."""
    print(f"\n## {suite.title}\n")
    print("| Job | jaxglm | Fastest peer | Ratio | First call adds | Peak memory |")
    print("| --- | --- | --- | --- | --- | --- |", flush=True)
    details = []
    for job in suite.jobs:
        timings = race([suite.ours, *suite.peers], job)
        ours = timings.pop(suite.ours.name)
        gaps = {name: disagreement(ours.answer, peer.answer) for name, peer in timings.items()}
        accurate = [name for name in timings if gaps[name] <= AGREEMENT]
        best = min(accurate, key=lambda name: timings[name].seconds, default=None)
        versus = "none | "
        if best:
            seconds = timings[best].seconds
            versus = f"{best}, {duration(seconds)} | {seconds / ours.seconds:.1f}"
        costs = f"{max(ours.first, 0):.1f} s | {ours.megabytes:.0f} MB"
        print(f"| {job} | {duration(ours.seconds)} | {versus} | {costs} |", flush=True)
        details += [
            f"{job}: {name} {duration(peer.seconds)}, first call adds {max(peer.first, 0):.1f} s, "
            f"{peer.megabytes:.0f} MB, differs by {gaps[name]:.0e}"
            + ("" if name in accurate else " (too far to count)")
            for name, peer in timings.items()
        ]
    print("", *details, sep="\n")
