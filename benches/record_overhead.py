#!/usr/bin/env python3
"""What `vramsim.record` costs, beside no recording and PyTorch's default history.

It needs a GPU, torch, transformers and vramsim, and prints the tables of docs/benchmarks.md.
"""

import argparse
import contextlib
import ctypes
import importlib
import io
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import vramsim

# The type checker runs without these.
torch = importlib.import_module("torch")
transformers = importlib.import_module("transformers")

Step = Callable[[], None]
MODES = ("No recording", "`vramsim.record`", "PyTorch's default")
# Layers, width, batch, tokens, and the steps in one timing.
WORKLOADS = {"Launch-bound": (6, 128, 1, 32, 10), "GPU-bound": (12, 768, 16, 1024, 3)}


def training_step(layers: int, width: int, batch: int, tokens: int) -> Step:
    config = transformers.GPT2Config(n_layer=layers, n_embd=width, n_head=width // 64)
    with torch.device("cuda"):
        model = transformers.GPT2LMHeadModel(config).train()
        ids = torch.randint(config.vocab_size, (batch, tokens))
    optimizer = torch.optim.AdamW(model.parameters())

    def step() -> None:
        with torch.autocast("cuda", torch.bfloat16):
            loss = model(ids, labels=ids).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


@contextlib.contextmanager
def recording(mode: str, path: Path) -> Iterator[None]:
    if mode == MODES[1]:
        with contextlib.redirect_stderr(io.StringIO()), vramsim.record(path):
            yield
    elif mode == MODES[2]:
        torch.cuda.memory._record_memory_history()
        yield
        torch.cuda.memory._record_memory_history(None)
    else:
        yield


def seconds(work: Callable[[], object], times: int = 1) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(times):
        work()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / times


def step_times(step: Step, steps: int, rounds: int, path: Path) -> list[float]:
    """Each mode's median. The modes take turns, and each goes first as often."""
    times: dict[str, list[float]] = {mode: [] for mode in MODES}
    for turn in range(rounds):
        for mode in MODES[turn % 3 :] + MODES[: turn % 3]:
            with recording(mode, path):
                step()
                times[mode].append(seconds(step, steps))
    return [statistics.median(times[mode]) for mode in MODES]


def heap_bytes() -> int:
    """What glibc's allocator has handed out, which unlike the resident size also shrinks."""

    class Usage(ctypes.Structure):
        _fields_ = [("counts", ctypes.c_size_t * 10)]

    ask = ctypes.CDLL(None).mallinfo2
    ask.restype = Usage
    counts = ask().counts
    mapped_bytes, used_bytes = counts[4], counts[7]
    return int(mapped_bytes + used_bytes)


def history_costs(step: Step, steps: int, folder: Path) -> None:
    print(
        "\n| | Events | Memory an event | Dump, an event | File, an event |\n|---|--:|--:|--:|--:|"
    )
    for mode, name in [(MODES[1], "a.pickle"), (MODES[1], "b.pickle.gz"), (MODES[2], "c.pickle")]:
        path = folder / name
        # A snapshot frees the stacks that earlier histories left behind.
        torch.cuda.memory._snapshot()
        with contextlib.ExitStack() as scope:
            before_bytes = heap_bytes()
            scope.enter_context(recording(mode, path))
            seconds(step, steps)
            held_bytes = heap_bytes() - before_bytes
            # This also keeps the one-time reading of C++ symbols out of the dump's time.
            events = sum(map(len, torch.cuda.memory._snapshot()["device_traces"]))
            if mode == MODES[1]:
                dump_seconds = seconds(scope.close)
            else:
                dump_seconds = seconds(lambda to=path: torch.cuda.memory._dump_snapshot(str(to)))  # type: ignore[misc]
        print(
            f"| {mode}, {name[1:]} | {events:,} | {held_bytes / events:.0f} B "
            f"| {dump_seconds / events * 1e6:.1f} µs | {path.stat().st_size / events:.0f} B |",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=6, help="timings of each mode")
    rounds = parser.parse_args().rounds
    transformers.logging.set_verbosity_error()
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}\n")
    print(f"| Step | {' | '.join(MODES)} |\n|---|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as folder:
        steps = {name: training_step(*shape[:4]) for name, shape in WORKLOADS.items()}
        for name, step in steps.items():
            seconds(step, 3)
            base, *others = step_times(step, WORKLOADS[name][4], rounds, Path(folder, "run.pickle"))
            cells = [f"{other * 1e3:.1f} ms ({other / base - 1:+.1%})" for other in others]
            print(f"| {name} | {base * 1e3:.1f} ms | {' | '.join(cells)} |", flush=True)
        history_costs(steps["Launch-bound"], 25, Path(folder))


if __name__ == "__main__":
    main()
