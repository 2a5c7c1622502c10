"""Timing several contenders on one job, each in its own process, in alternating rounds."""

import os
import pickle
import resource
import subprocess
import sys
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

ROUNDS = 5
AGREEMENT = 1e-3  # a peer whose answer is further from ours is not credited with its time
THREAD_LIMITS = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "RAYON_NUM_THREADS")
CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
ROOT = Path(__file__).parent.parent
# Peers with no build for this Python run in an older one, which `make bench` sets up.
OLDER_PYTHON = {"glum": "3.14", "PyDESeq2": "3.14", "rustystats": "3.11", "adelie": "3.11"}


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


def _send(pipe, message):
    pickle.dump(message, pipe)
    pipe.flush()


def serve():
    """Be one contender: read its job from standard input, and then run it whenever asked."""
    requests, replies = sys.stdin.buffer, os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # whatever a peer prints must not pass for a reply
    warnings.simplefilter("ignore")
    contender, job = pickle.load(requests)
    try:
        call = contender.prepare(job)
    except ImportError as error:
        print(f"{contender.name} is skipped: {error}", file=sys.stderr)
        call = None
    _send(replies, call is not None)
    while call is not None and pickle.load(requests):
        start = time.perf_counter()
        answer = call()
        seconds = time.perf_counter() - start
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        units = len(next(iter(answer.values())))
        # As lists, since NumPy 1 cannot unpickle the arrays of NumPy 2.
        sample = {name: np.asarray(values[:16]).tolist() for name, values in answer.items()}
        megabytes = peak / 2 ** (20 if sys.platform == "darwin" else 10)
        _send(replies, (seconds, units, megabytes, sample))


def _ask(process, message):
    _send(process.stdin, message)
    return pickle.load(process.stdout)


def _launch(contender, job):
    older = OLDER_PYTHON.get(contender.name.split()[0])
    python = ROOT / f".venv-{older}/bin/python" if older else sys.executable
    settings = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}  # the processes share one GPU
    settings |= dict.fromkeys(THREAD_LIMITS, "1") if contender.loops else {}
    process = subprocess.Popen(
        [python, "-c", "from benchmarks.harness import serve; serve()"],
        cwd=ROOT,
        env=os.environ | settings,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
    )
    return process if _ask(process, (contender, job)) else None


def race(contenders, job):
    """The best time of each contender. Alternating them spreads a busy spell over all alike."""
    processes = {c: process for c in contenders if (process := _launch(c, job))}
    runs = {contender: [] for contender in processes}
    for _ in range(1 + ROUNDS):
        for contender, process in processes.items():
            runs[contender].append(_ask(process, True))
            time.sleep(0.15)  # for BLAS threads to stop spinning
    for process in processes.values():
        process.communicate(pickle.dumps(False))
    timings = {}
    for contender, (first, *rest) in runs.items():
        best = min(run[0] for run in rest)
        _, units, megabytes, sample = rest[-1]
        answer = {name: np.array(values) for name, values in sample.items()}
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
