#!/usr/bin/env python3
"""What writing a full history costs, beyond PyTorch's own snapshot call.

It needs Linux, vramsim and a CUDA build of torch. The peer is `pickle.dump` of the same history.
"""

import importlib
import itertools
import pickle
import re
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import vramsim

# The type checker runs without it.
torch = importlib.import_module("torch")

EVENTS, FRAMES = 1_000_000, 30


def memory_mib(field: str) -> int:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) >> 10


def allocate(depth: int) -> None:
    if depth:
        return allocate(depth - 1)
    for index in range(EVENTS // 3):
        torch.empty(1 + index % 4096, device="cuda")
    return None


def measure(name: str, write: Callable[[], object]) -> None:
    take, ticks, done = torch.cuda.memory._snapshot, list[float](), threading.Event()
    taken: dict[str, float] = {}

    def noting() -> Any:
        snapshot = take()
        # This resets the peak.
        Path("/proc/self/clear_refs").write_text("5")
        taken.update(at=time.perf_counter(), mib=memory_mib("VmRSS"))
        return snapshot

    def tick() -> None:
        while not done.wait(0.001):
            ticks.append(time.perf_counter())

    other = threading.Thread(target=tick)
    other.start()
    torch.cuda.memory._snapshot, start = noting, time.perf_counter()
    write()
    torch.cuda.memory._snapshot, end = take, time.perf_counter()
    done.set()
    other.join()
    later = [taken["at"], *(it for it in ticks if taken["at"] < it < end), end]
    pause = max(after - before for before, after in itertools.pairwise(later))
    print(
        f"| {name} | {taken['at'] - start:.2f} s | {end - taken['at']:.2f} s | {pause:.2f} s "
        f"| {memory_mib('VmHWM') - taken['mib']:.0f} MiB |"
    )


def main() -> None:
    print("| | The snapshot call | After it | Longest pause after it | More memory |")
    with tempfile.TemporaryDirectory() as folder, vramsim.record(f"{folder}/a") as recording:
        allocate(FRAMES - 3)
        before_mib = memory_mib("VmRSS")
        measure("`vramsim.record`", recording.save)
        print(f"The peak was {memory_mib('VmHWM') - before_mib} MiB above the running job's.")
        with open(f"{folder}/b", "wb") as file:
            measure("`pickle.dump`", lambda: pickle.dump(torch.cuda.memory._snapshot(), file))


if __name__ == "__main__":
    main()
