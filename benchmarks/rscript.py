"""Calling an R peer, in one R process that holds the data."""

import shutil
import subprocess
import tempfile
from pathlib import Path

import numpy as np

SERVER = """
library({package})
read <- function(name, rows) matrix(readBin(name, "double", file.size(name) / 8), rows)
{arrays}
cat("ready\\n")
requests <- file("stdin", "r")
while (length(readLines(requests, 1))) {{
    writeBin(as.double({expression}), "answer")
    cat("done\\n")
}}
"""


def r_call(package, expression, **arrays):
    """A function that gives the flattened value of an R expression; None without the package."""
    if not shutil.which("Rscript"):
        return None
    folder = tempfile.TemporaryDirectory()
    for name, values in arrays.items():
        np.ravel(values, "F").astype(float).tofile(Path(folder.name, name))
    reads = "\n".join(f'{name} <- drop(read("{name}", {len(x)}))' for name, x in arrays.items())
    script = SERVER.format(package=package, arrays=reads, expression=expression)
    Path(folder.name, "serve.R").write_text(script)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    process = subprocess.Popen(["Rscript", "serve.R"], cwd=folder.name, bufsize=0, **pipes)

    def call():
        process.stdin.write(b"\n")
        process.stdout.readline()
        return np.fromfile(Path(folder.name, "answer"))

    return call if process.stdout.readline() else None
