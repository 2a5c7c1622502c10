"""Usage: python -m benchmarks [suite ...] [--only TEXT]"""

import argparse
import platform
from importlib import import_module, metadata

from benchmarks.harness import CORES, report

SUITES = ["batch", "single", "formula", "genes", "bootstrap", "gradient", "screen", "path"]

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Time jaxglm against its peers.")
    parser.add_argument("suites", nargs="*", metavar="suite", help=f"any of {', '.join(SUITES)}")
    parser.add_argument("--only", default="", help="run the jobs whose name contains this")
    arguments = parser.parse_args()
    print(f"{CORES} cores, Python {platform.python_version()}, JAX {metadata.version('jax')}")
    for name in arguments.suites or SUITES:
        for suite in import_module(f"benchmarks.{name}").SUITES:
            if jobs := [job for job in suite.jobs if arguments.only in str(job)]:
                report(suite._replace(jobs=jobs))
