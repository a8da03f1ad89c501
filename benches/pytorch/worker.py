"""One workload under one allocator, in a forked process that takes its steps when told to."""

import contextlib
import multiprocessing
import os
import tempfile
import time
import traceback
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any

import torch
import vramsim
from workloads import Steps, Workload

MIB = 1 << 20


@dataclass(frozen=True)
class Setup:
    ours: str | None = None
    """vramsim's settings, or None for PyTorch's allocator."""
    theirs: str = ""
    limit_mib: int | None = None
    predicts: str = ""
    """Record the first steps, and ask `whatif` what these settings would reserve."""


class Failed(Exception):
    """The workload raised, or its process died."""


class Worker:
    def __init__(self, workload: Workload, setup: Setup) -> None:
        self.pipe, far_end = multiprocessing.Pipe()
        fork = multiprocessing.get_context("fork")
        self.process = fork.Process(target=serve, args=(workload, setup, far_end))
        self.process.start()
        far_end.close()

    def ask(self, request: int | None) -> None:
        """None runs the first steps. A number times that many more."""
        self.pipe.send(request)

    def has_answered(self) -> bool:
        return self.pipe.poll()

    def answer(self) -> Any:
        try:
            answer = self.pipe.recv()
        except EOFError:
            self.process.join()
            raise Failed(f"the process ended with status {self.process.exitcode}") from None
        if isinstance(answer, Failed):
            raise answer
        return answer

    def stop(self) -> None:
        self.process.kill()
        self.process.join()


def serve(workload: Workload, setup: Setup, pipe: Connection) -> None:
    try:
        pipe.recv()
        steps, facts = take_first_steps(workload, setup)
        pipe.send(facts)
        count = pipe.recv()
        share_cores()
        while True:
            pipe.send((time_steps(steps, count), torch.cuda.max_memory_reserved()))
            count = pipe.recv()
    except Exception:
        pipe.send(Failed(traceback.format_exc()))


def take_first_steps(workload: Workload, setup: Setup) -> tuple[Steps, dict[str, Any]]:
    if setup.ours is not None:
        vramsim.install(setup.ours)
    if setup.theirs:
        torch._C._accelerator_setAllocatorSettings(setup.theirs)
    torch.manual_seed(0)
    if setup.limit_mib:
        fraction = setup.limit_mib * MIB / torch.cuda.mem_get_info()[1]
        torch.cuda.set_per_process_memory_fraction(fraction)
    if setup.predicts:
        return iter(()), {"predicted": predict(workload, setup.predicts)}
    steps = workload.start()
    time_steps(steps, workload.first_steps)
    stats = torch.cuda.memory_stats()
    return steps, {kind: stats[f"{kind}_bytes.all.peak"] for kind in ("reserved", "requested")}


def predict(workload: Workload, conf: str) -> int:
    with tempfile.TemporaryDirectory() as folder:
        path = os.path.join(folder, "run.pickle")
        with vramsim.record(path, stacks=None, max_entries=None):
            time_steps(workload.start(), workload.first_steps)
        (device,) = vramsim.whatif(folder, conf=conf)["devices"]
    return int(device["memory_stats"]["reserved_bytes.all.peak"])


def time_steps(steps: Steps, count: int) -> float:
    start = time.perf_counter()
    for _ in range(count):
        next(steps)
    torch.cuda.synchronize()
    return time.perf_counter() - start


def share_cores() -> None:
    """Cores differ in speed by more than the allocators do, so every worker gets the same ones."""
    cores = sorted(os.sched_getaffinity(0))[-4:]
    for thread in os.listdir("/proc/self/task"):
        with contextlib.suppress(ProcessLookupError):
            os.sched_setaffinity(int(thread), cores)
