#!/usr/bin/env python3
"""Runs PyTorch's own tests on its allocator and on ours, and lists each difference.

It needs a GPU, vramsim, pytest with xdist and timeout, and expecttest. PyTorch's wheels have no
tests, so they are fetched with micromamba into a folder outside the repository's files.
The exit status is 1 if a test passes on PyTorch's allocator and, for no listed reason, not on ours.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from xml.etree import ElementTree

# The newest build on conda-forge that has its tests.
PACKAGE = "pytorch=2.8.0=cpu_generic_py311_*_0"
CLASSES = ("TestCuda", "TestCudaMallocAsync", "TestBlockStateAbsorption", "TestMemPool")
TESTS = [f"test_cuda.py::{name}" for name in CLASSES]
TESTS += ["test_cuda_trace.py", "test_multiprocessing.py", "inductor/test_cudagraph_trees.py"]
# Names that later releases changed.
RENAMES = {r"@serialTest$": "@serialTest()", r"\bHAS_CUDA\b": "HAS_CUDA_AND_TRITON"}
FILL_THE_CARD = "out_of_memory or per_process_memory_fraction or max_large_axis or huge_index"
FILL_THE_CARD += " or randint_generation"
HOST_ONLY = "test_fs or test_fd or pinned_memory or host_memory"
# Tests that assert `native`'s own placement, with what differs. They must pass under that back end.
OF_NATIVE: dict[str, str] = {}

# Each test's failure, or None if it passed. Those that were skipped are left out.
Results = dict[str, str | None]


def fetch(folder: Path) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        command = ["micromamba", "create", "--quiet", "--yes", "--no-deps", "-c", "conda-forge"]
        environment = os.environ | {"CONDA_PKGS_DIRS": f"{scratch}/packages"}
        subprocess.run([*command, "-p", f"{scratch}/env", PACKAGE], env=environment, check=True)
        source = next(Path(scratch).rglob("info/test/test"))
        for name in {test.partition("::")[0] for test in TESTS}:
            text = (source / name).read_text()
            for old, new in RENAMES.items():
                text = re.sub(old, new, text, flags=re.MULTILINE)
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(text)


def run(folder: Path, conf: str | None, *arguments: str) -> Results:
    """On our allocator with these settings, in child processes too, or with None on PyTorch's."""
    launcher = [] if conf is None else ["-m", "vramsim", "run", "--conf", conf, "--"]
    with tempfile.TemporaryDirectory() as scratch:
        report = Path(scratch, "report.xml")
        command = [sys.executable, *launcher, "-m", "pytest", "-q", "--timeout=90", "--rootdir=."]
        command += ["-c", os.devnull, "-p", "no:cacheprovider", f"--junitxml={report}", *arguments]
        environment = os.environ | {"TORCHINDUCTOR_COMPILE_THREADS": "1", "OMP_NUM_THREADS": "1"}
        subprocess.run(command, cwd=folder, env=environment, stdout=sys.stderr, check=False)
        cases = ElementTree.parse(report).iter("testcase")
    results: Results = {}
    for case in cases:
        module, _, group = case.attrib["classname"].rpartition(".")
        name = f"{module.replace('.', '/')}.py::{group}::{case.attrib['name']}"
        failures = [it.get("message", "") for it in case if it.tag in ("failure", "error")]
        if failures or case.find("skipped") is None:
            # A failed test's teardown can fail too, and is listed after it.
            results[name] = results.get(name) or next(iter(failures), None)
    return results


def count_passed(results: Results, names: list[str]) -> str:
    passed = [name for name in names if results.get(name, "") is None]
    inductors = sum(name.startswith("inductor/") for name in passed)
    return f"{len(passed) - inductors} of the allocator's tests and {inductors} of inductor's"


def compare(folder: Path, conf: str) -> int:
    shared = [f"-n{max(1, (os.cpu_count() or 2) // 2)}", *TESTS]
    shared += ["-k", f"not ({FILL_THE_CARD} or {HOST_ONLY})"]
    with ThreadPoolExecutor() as threads:
        theirs, ours = threads.map(lambda it: run(folder, it, *shared), [None, conf])
    for results, it in [(theirs, None), (ours, conf)]:
        results |= run(folder, it, "-n1", "-k", FILL_THE_CARD, *TESTS[: len(CLASSES)])
    passing = sorted(name for name, failure in theirs.items() if failure is None)

    def failing(results: Results, names: list[str]) -> list[str]:
        return [name for name in names if results.get(name, "") is not None]

    # A test that reads the card's free memory can fail beside others, so each gets a try alone.
    if differing := failing(ours, passing):
        ours |= run(folder, conf, "-n1", *differing)
    differing = failing(ours, passing)
    native = run(folder, "backend:native", "-n1", *differing) if differing else {}
    print(f"PyTorch's allocator passes {count_passed(theirs, passing)}.")
    print(f"Of those, {conf} passes {count_passed(ours, passing)}.")
    faults = failing(native, differing)
    for name in differing:
        reason = OF_NATIVE.get(name.rpartition("::")[2]) if name not in faults else None
        where = "also under" if name in faults else "not under"
        print(f"{name}: {reason or f'FAILED, {where} backend:native: {ours.get(name)}'}"[:600])
        faults += [] if reason else [name]
    # A file that no longer imports fails on both allocators alike.
    unrun = [test for test in TESTS if not any(name.startswith(test) for name in passing)]
    for test in unrun:
        print(f"{test}: FAILED, since none of it passes on PyTorch's allocator")
    return 1 if faults or unrun else 0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where the tests are, or are to be put")
    parser.add_argument("--fetch-only", action="store_true", help="needs no GPU")
    parser.add_argument("--conf", default="backend:compact", help="default: %(default)s")
    arguments = parser.parse_args()
    if not (arguments.folder / "test_cuda.py").exists():
        fetch(arguments.folder)
    return 0 if arguments.fetch_only else compare(arguments.folder, arguments.conf)


if __name__ == "__main__":
    sys.exit(main())
