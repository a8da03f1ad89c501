#!/usr/bin/env python3
"""Runs the corpus's large jobs under each allocator in turn, and compares time, memory and output.

Each run is a process with the GPU to itself, and its time is that of all steps after the first.
PyTorch's default runs twice, which shows the noise. It needs an 80 GB GPU.
The exit status is 1 if a run fails, or prints other losses where the default's two runs agree.
"""

import argparse
import importlib
import json
import multiprocessing
import os
import re
import runpy
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

# The runs are forked, so importing the libraries must not start CUDA.
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
LIBRARIES = ("torchvision", "transformers.trainer", "transformers.models.llama.modeling_llama")
ONE_RANK = {
    "RANK": "0",
    "LOCAL_RANK": "0",
    "WORLD_SIZE": "1",
    "MASTER_ADDR": "127.0.0.1",
    "MASTER_PORT": "29517",
}
JOBS = {
    "compiled_gpt": ["compiled_gpt.py"],
    "ddp_resnet": ["ddp_resnet.py"],
    "fsdp2_8b": ["--ranks", "8", "fsdp2_8b.py"],
    "generate_7b": ["generate_7b.py"],
    "hf_trainer": ["hf_trainer.py"],
    "moe": ["moe.py"],
    "sft_3b": ["sft_3b.py"],
    "sft_3b_emptied": ["sft_3b.py", "--empty-cache"],
}
ROLES = ("again", "default", "compact", "expandable", "limited")
LIMIT = 1.02

Run = dict[str, Any]


class TimedLines:
    """Stands for stdout, and notes when each line ended."""

    def __init__(self) -> None:
        self.text, self.times = "", list[float]()

    def write(self, text: str) -> None:
        self.text += text
        self.times += [time.perf_counter()] * text.count("\n")

    def flush(self) -> None:
        pass

    def isatty(self) -> bool:
        return False


def run_here(stem: Path, conf: str, arguments: list[str]) -> None:
    os.environ.update(ONE_RANK, PYTORCH_CUDA_ALLOC_CONF=conf)
    sys.stdout = lines = TimedLines()
    sys.argv = ["measure.py", str(stem), *arguments]
    facts = runpy.run_path("measure.py", run_name="__main__")["facts"]
    # A job with no optimizer prints a line for each batch.
    steps = facts["seconds_between_steps"][1:-1] or [lines.times[-1] - lines.times[0]]
    stats = facts["memory_stats"]
    run = {key: stats[f"{key}_bytes.all.peak"] for key in ("reserved", "requested")}
    losses = re.sub(r"'\w*(runtime|second)': [^,}]*", "", lines.text)
    run |= {"steps": steps, "seconds": sum(steps), "losses": losses, "oom": facts["oom"]}
    stem.write_text(json.dumps(run | {"waits": stats["num_sync_all_streams"]}))


def run(job: str, role: str, earlier: dict[str, list[Run]]) -> Run:
    flags = ["--ours", "backend:compact"] if role in ("compact", "limited") else []
    if role == "limited":
        flags += ["--cap-mib", str(int(earlier["compact"][0]["requested"] * LIMIT) >> 20)]
    conf = "expandable_segments:True" if role == "expandable" else ""
    with tempfile.TemporaryDirectory() as folder:
        stem = Path(folder, "run")
        fork = multiprocessing.get_context("fork")
        child = fork.Process(target=run_here, args=(stem, conf, flags + JOBS[job]))
        child.start()
        child.join()
        result: Run = json.loads(stem.read_text())
    if result["oom"]:
        raise RuntimeError(result["oom"])
    return result


def table_row(job: str, runs: dict[str, list[Run]]) -> str:
    def median(role: str, key: str) -> float:
        return float(statistics.median(run[key] for run in runs[role]))

    seconds = median("default", "seconds")
    cells = [job, f"{seconds:.3f}"]
    for role, of_role in runs.items():
        reserved = median(role, "reserved") / median(role, "requested")
        same = "" if of_role[0]["losses"] == runs["default"][0]["losses"] else ", other losses"
        cells.append(f"{role} {median(role, 'seconds') / seconds:.3f}, {reserved:.3f}{same}")
    return "| " + " | ".join(cells) + " |"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="CORPUS/jobs")
    parser.add_argument("jobs", nargs="*", metavar="JOB", help=", ".join(JOBS))
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--roles", default=",".join(ROLES), help="default: %(default)s")
    parser.add_argument("--json", type=lambda path: Path(path).resolve(), help="for every figure")
    arguments = parser.parse_args()
    if "limited" in arguments.roles.partition("compact")[0]:
        parser.error("limited must come after compact, which measures what the job requests")
    os.chdir(arguments.folder)
    for library in LIBRARIES:
        importlib.import_module(library)
    print("| job | default's seconds | time over the default's, and reserved over requested … |")
    everything, status = dict[str, dict[str, list[Run]]](), 0
    for job in arguments.jobs or JOBS:
        runs = everything[job] = {}
        try:
            for role in arguments.roles.split(",") * arguments.rounds:
                result = run(job, role, runs)
                runs.setdefault(role, []).append(result)
        except (RuntimeError, FileNotFoundError) as error:
            print(f"{job} failed as {role}: {error}")
            status = 1
        losses = {role: of_role[0]["losses"] for role, of_role in runs.items()}
        if "again" in losses and losses["again"] == losses.get("default"):
            status |= len(set(losses.values())) > 1
        if "default" in runs:
            print(table_row(job, runs), flush=True)
        if arguments.json:
            arguments.json.write_text(json.dumps(everything))
    return status


if __name__ == "__main__":
    sys.exit(main())
