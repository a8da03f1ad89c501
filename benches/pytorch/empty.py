#!/usr/bin/env python3
"""Times `torch.empty` and its free from a warm cache, on PyTorch's allocator and on ours.

Each allocator has a process of its own, and they take turns. It needs a GPU.
"""

import multiprocessing
import random
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection

import torch
import vramsim

ALLOCATORS = {"PyTorch": None, "compact": "backend:compact", "native": "backend:native"}
LIVE_BLOCKS, STEPS, WARM_UP_ROUNDS, TIMED_ROUNDS = 1000, 10_000, 5, 9


def replace_blocks(blocks: list[torch.Tensor | None], steps: list[tuple[int, int]]) -> None:
    device = torch.device("cuda", 0)
    for slot, size in steps:
        blocks[slot] = None
        blocks[slot] = torch.empty(size, dtype=torch.uint8, device=device)


def serve(conf: str | None, pipe: Connection) -> None:
    if conf:
        vramsim.install(conf)
    rng = random.Random(1)
    steps = [(rng.randrange(LIVE_BLOCKS), int(2 ** rng.uniform(9, 26))) for _ in range(STEPS)]
    blocks: list[torch.Tensor | None] = [None] * LIVE_BLOCKS
    while count := pipe.recv():
        shares = [[step for step in steps if step[0] % count == part] for part in range(count)]
        start = time.perf_counter()
        with ThreadPoolExecutor(count) as threads:
            list(threads.map(replace_blocks, [blocks] * count, shares))
        pipe.send((time.perf_counter() - start) / STEPS)


def main() -> None:
    fork, pipes = multiprocessing.get_context("fork"), {}
    for name, conf in ALLOCATORS.items():
        pipes[name], far_end = fork.Pipe()
        fork.Process(target=serve, args=(conf, far_end), daemon=True).start()
        far_end.close()
    for count in (1, 8):
        times: dict[str, list[float]] = {name: [] for name in pipes}
        for _ in range(WARM_UP_ROUNDS + TIMED_ROUNDS):
            for name, pipe in pipes.items():
                pipe.send(count)
                times[name].append(pipe.recv())
        medians = {name: statistics.median(it[WARM_UP_ROUNDS:]) for name, it in times.items()}
        print(f"threads: {count}", *(f"{name} {it * 1e9:,.0f} ns" for name, it in medians.items()))


if __name__ == "__main__":
    main()
