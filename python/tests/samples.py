"""The sample recordings, and the command, for tests that need no torch."""

import lzma
import pickle
import subprocess
import sys
from pathlib import Path

FOLDER = Path(__file__).resolve().parents[2] / "traces/samples"
VRAMSIM = [sys.executable, "-m", "vramsim"]
MESSAGE = (
    "CUDA out of memory. Tried to allocate 2.00 GiB. GPU 0 has a total capacity of 15.77 GiB of "
    "which 1.10 GiB is free. Including non-PyTorch memory, this process has 14.66 GiB memory in "
    "use. Of the allocated memory 10.20 GiB is allocated by PyTorch, and 4.10 GiB is reserved by "
    "PyTorch but unallocated."
)


def path(name):
    return FOLDER / f"{name}.pickle.xz"


def loaded(name):
    return pickle.loads(lzma.decompress(path(name).read_bytes()))


def run(*words, status=0, **options):
    """Runs a command, and checks its exit status unless `status` is None."""
    done = subprocess.run(
        words, capture_output=True, errors="surrogateescape", timeout=300, **options
    )
    assert status in (None, done.returncode), f"{done.returncode}\n{done.stdout}{done.stderr}"
    return done


def python(*words, **options):
    return run(sys.executable, *words, **options)


def command(*words, **options):
    return run(*VRAMSIM, *words, **options)
