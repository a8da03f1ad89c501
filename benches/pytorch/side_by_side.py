#!/usr/bin/env python3
"""Runs PyTorch workloads under vramsim's allocator and under PyTorch's, side by side on one GPU.

Each allocator has a process of its own. Memory is measured over a workload's first steps. The
processes then take turns at the same later steps, so that drift in the machine reaches all alike.
A second process on PyTorch's default shows how far two runs of one allocator differ.

It needs vramsim, the packages in requirements.txt, and 70 GiB of GPU memory.
The exit status is 1 if a workload fails or misses a target.
"""

import argparse
import gc
import json
import math
import os
import sys
import time
from pathlib import Path
from typing import Any

# The workers are forked, so importing the libraries must not start CUDA.
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"

import pynvml  # noqa: E402
import torch  # noqa: E402
from worker import MIB, Failed, Setup, Worker  # noqa: E402
from workloads import WORKLOADS, Workload  # noqa: E402

TIMED = ("default", "compact", "again", "native", "expandable")
TURN_SECONDS = 0.1
MOST_SLOWDOWN = 1.02
MOST_SLOWDOWN_WHEN_EMPTYING = 1.8
MOST_PREDICTION_ERROR = 0.01
MOST_CUDNN_BYTES = 4 << 30

Results = dict[str, dict[str, Any]]


def take_first_steps(workers: dict[str, Worker], results: Results) -> None:
    """Watches the driver's count for each process meanwhile. It includes the context."""
    gpu = pynvml.nvmlDeviceGetHandleByIndex(0)
    peaks = {worker.process.pid: 0 for worker in workers.values()}
    for worker in workers.values():
        worker.ask(None)
    is_done = False
    while not is_done:
        is_done = all(worker.has_answered() for worker in workers.values())
        for process in pynvml.nvmlDeviceGetComputeRunningProcesses(gpu):
            peaks[process.pid] = max(peaks.get(process.pid, 0), process.usedGpuMemory or 0)
        time.sleep(0.001)
    for name, worker in workers.items():
        try:
            results[name] = worker.answer() | {"driver": peaks[worker.process.pid]}
        except Failed as failure:
            results[name] = {"error": str(failure)}


def take_turns(workers: dict[str, Worker], seconds: float, results: Results) -> None:
    # Whoever meets a shape first may fill a library's cache on disk for the rest, so the control
    # always goes first.
    names = [name for name in workers if name != "again"]
    turns: dict[str, list[float]] = {name: [] for name in workers}
    count = 1
    while sum(turns["default"]) < seconds:
        names = names[1:] + names[:1]
        for name in ["again", *names]:
            workers[name].ask(count)
            taken, results[name]["reserved_in_all"] = workers[name].answer()
            turns[name].append(taken)
            results[name]["steps"] = results[name].get("steps", 0) + count
        count = math.ceil(TURN_SECONDS * results["default"]["steps"] / sum(turns["default"]))
    for name, times in turns.items():
        results[name] |= {"step": sum(times) / results[name]["steps"], "turns": times}


def measure(workload: Workload, compact: str, seconds: float) -> Results:
    setups = {
        "default": Setup(),
        "compact": Setup(ours=compact),
        "again": Setup(),
        "native": Setup(ours="backend:native"),
        "expandable": Setup(theirs="expandable_segments:True"),
        "recorded": Setup(predicts=compact),
    }
    if workload.tight_mib:
        setups["tight default"] = Setup(limit_mib=workload.tight_mib)
        setups["tight compact"] = Setup(ours=compact, limit_mib=workload.tight_mib)
    workers = {name: Worker(workload, setup) for name, setup in setups.items()}
    results: Results = {}
    try:
        alone = [{name: worker} for name, worker in workers.items()]
        for group in alone if workload.needs_the_gpu_alone else [workers]:
            take_first_steps(group, results)
        for name in workers.keys() - TIMED:
            workers[name].stop()
        if not any("error" in results[name] for name in TIMED):
            take_turns({name: workers[name] for name in TIMED}, seconds, results)
    except Failed as failure:
        results["turns"] = {"error": str(failure)}
    finally:
        for worker in workers.values():
            worker.stop()
    return results


def judge(name: str, results: Results) -> list[str]:
    misses = []
    for role, result in results.items():
        if role == "tight default":
            if "OutOfMemoryError" not in result.get("error", ""):
                misses.append("PyTorch's default does not run out of memory under the tight limit")
        elif "error" in result:
            misses.append(f"{role} failed: {result['error']}")
    compact, default = results.get("compact", {}), results.get("default", {})
    most = MOST_SLOWDOWN_WHEN_EMPTYING if WORKLOADS[name].empties_the_cache else MOST_SLOWDOWN
    if "step" in compact and compact["step"] > most * default["step"]:
        misses.append(f"a step takes {compact['step'] / default['step']:.3f} times as long")
    if "reserved" not in compact:
        return misses
    if not compact["driver"]:
        misses.append("the driver does not report memory by process here")
    predicted = results.get("recorded", {}).get("predicted")
    if name == "cudnn_benchmark":
        # The recording holds the workspace that our allocator does not offer.
        if compact["reserved"] > MOST_CUDNN_BYTES:
            misses.append(f"cuDNN's search reserves {compact['reserved'] // MIB:,} MiB")
    elif predicted and abs(compact["reserved"] / predicted - 1) > MOST_PREDICTION_ERROR:
        misses.append(f"it reserves {compact['reserved'] / predicted:.3f} times the prediction")
    return misses


def table_row(name: str, results: Results) -> str:
    def mib(role: str, key: str) -> str:
        size = results.get(role, {}).get(key)
        return f"{size / MIB:,.0f}" if size else "-"

    cells = [name, *(mib(role, "driver") for role in ("default", "expandable", "compact"))]
    cells += [mib("compact", "reserved"), mib("recorded", "predicted")]
    if step := results.get("default", {}).get("step"):
        others = ("again", "expandable", "native", "compact")
        cells += [f"{step * 1000:.2f}", *(f"{results[role]['step'] / step:.3f}" for role in others)]
    return "| " + " | ".join(cells) + " |"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=", ".join(WORKLOADS))
    parser.add_argument("--seconds", type=float, default=3, help="how long to time each allocator")
    parser.add_argument("--json", type=Path, help="where to write every figure")
    parser.add_argument("--conf", default="", help="more settings for compact")
    parser.add_argument(
        "--no-cudnn-attention",
        action="store_true",
        help="cuDNN plans attention for each new length, which takes longer than a step",
    )
    arguments = parser.parse_args()
    if unknown := set(arguments.workloads) - WORKLOADS.keys():
        parser.error(f"there is no workload {min(unknown)}")
    compact = f"backend:compact,{arguments.conf}"
    if arguments.no_cudnn_attention:
        torch.backends.cuda.enable_cudnn_sdp(False)
    pynvml.nvmlInit()
    # A collection of the libraries' objects would swamp a turn.
    gc.freeze()
    print("| MiB by the driver | default | expandable | compact | reserved | predicted ", end="")
    print("| default's step, ms | again | expandable | native | compact |")
    everything, misses = {}, []
    for name in arguments.workloads or WORKLOADS:
        everything[name] = results = measure(WORKLOADS[name], compact, arguments.seconds)
        print(table_row(name, results), flush=True)
        misses += [f"{name}: {miss}" for miss in judge(name, results)]
        if arguments.json:
            arguments.json.write_text(json.dumps(everything))
    for miss in misses:
        print(f"MISSED {miss}")
    return 1 if misses else 0


if __name__ == "__main__":
    sys.exit(main())
