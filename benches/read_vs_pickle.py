#!/usr/bin/env python3
"""Time a command on a snapshot against Python's pickle.load, in the same run.

    benches/read_vs_pickle.py SNAPSHOT [--scale 10] [--page FILE] -- COMMAND...

The unpacked snapshot's path is added to COMMAND, or put in place of {}. With --scale, COMMAND also
runs on a history that many times as long. With --page, Chromium opens the report that COMMAND
wrote. pickle.load runs what a file tells it to, so use only snapshots that you trust.
"""

import argparse
import gzip
import lzma
import multiprocessing
import os
import pickle
import re
import shutil
import statistics
import struct
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

Record = dict[str, Any]

# Only the call is timed: neither Python's start nor the freeing of what it loaded.
LOAD = """
import os, pickle, sys, time
start = time.perf_counter()
snapshot = pickle.load(open(sys.argv[1], "rb"))
print(time.perf_counter() - start, flush=True)
os._exit(0)
"""


@dataclass
class Run:
    seconds: float
    peak_mib: float
    output: bytes


def run(command: list[str]) -> Run:
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        output = process.stdout.read() if process.stdout else b""
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
    seconds = time.perf_counter() - start
    if process.returncode != 0:
        sys.exit(f"{command[0]} exited with status {process.returncode}")
    return Run(seconds, usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10), output)


def time_command(command: list[str], snapshot: Path) -> Run:
    words = command if "{}" in command else [*command, "{}"]
    return run([str(snapshot) if word == "{}" else word for word in words])


def time_pickle(snapshot: Path) -> Run:
    result = run([sys.executable, "-c", LOAD, str(snapshot)])
    result.seconds = float(result.output)
    return result


def time_page(page: Path) -> Run:
    """A new browser starts, draws the report and exits."""
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-sync --log-level=3"
    flags += " --disable-background-networking --disable-component-update --dump-dom"
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        flags += " --no-sandbox"
    with tempfile.TemporaryDirectory() as profile:
        own = [f"--user-data-dir={profile}", page.resolve().as_uri()]
        return run(["chromium", *flags.split(), *own])


def without_start(opened: Run) -> Run:
    """The page's own count, from the request for it until it was drawn."""
    drawn = re.search(rb'data-drawn-ms="(\d+)"', opened.output)
    if not drawn:
        sys.exit("the page was not drawn")
    return Run(int(drawn[1]) / 1000, opened.peak_mib, b"")


def report(name: str, runs: list[Run]) -> tuple[float, float]:
    times = [each.seconds for each in runs]
    seconds, peak_mib = statistics.median(times), max(each.peak_mib for each in runs)
    spread = f"({min(times):.2f} to {max(times):.2f})"
    print(f"{name:<16}{seconds:7.2f} s {spread:<18}{peak_mib:7.0f} MiB")
    return seconds, peak_mib


def unpacked(snapshot: Path, folder: Path) -> Path:
    with snapshot.open("rb") as file:
        magic = file.read(2)
    if magic not in (b"\x1f\x8b", b"\xfd7"):
        return snapshot
    plain = folder / "snapshot.pickle"
    unpacker = gzip.GzipFile if magic == b"\x1f\x8b" else lzma.LZMAFile
    with unpacker(snapshot) as packed, plain.open("wb") as file:
        shutil.copyfileobj(packed, file)
    return plain


class Encoder:
    """Pickles as Python does, memo entries included, without keeping the objects alive.

    Objects that the original shares are shared within a repeat; frames and keys, across repeats.
    """

    def __init__(self) -> None:
        self.memo_size = 0
        self.lasting: dict[object, bytes] = {}
        self.stacks: dict[int, bytes] = {}

    def memoize(self) -> bytes:
        """Count a MEMOIZE opcode, and return the opcode that refers to its entry."""
        index, self.memo_size = self.memo_size, self.memo_size + 1
        return b"h" + bytes([index]) if index < 256 else b"j" + struct.pack("<I", index)

    def scalar(self, value: object) -> bytes:
        if isinstance(value, str):
            # PyTorch makes this string anew for each event.
            if value in self.lasting and value != "N/A":
                return self.lasting[value]
            self.lasting[value] = self.memoize()
            text = value.encode()
            if len(text) < 256:
                return b"\x8c" + bytes([len(text)]) + text + b"\x94"
            return b"X" + struct.pack("<I", len(text)) + text + b"\x94"
        return pickle.dumps(value, 2)[2:-1]

    def value(self, value: object) -> bytes:
        if isinstance(value, dict):
            return self.record(value)
        if isinstance(value, list | tuple):
            self.memoize()
            return b"]\x94(" + b"".join(map(self.value, value)) + b"e"
        return self.scalar(value)

    def record(self, record: Record) -> bytes:
        self.memoize()
        parts = [b"}\x94("]
        for key, value in record.items():
            parts.append(self.scalar(key))
            parts.append(self.stack(value) if key == "frames" else self.value(value))
        return b"".join(parts) + b"u"

    def stack(self, frames: list[Record]) -> bytes:
        if id(frames) in self.stacks:
            return self.stacks[id(frames)]
        self.stacks[id(frames)] = self.memoize()
        parts = [self.lasting.get(id(frame)) or self.new_frame(frame) for frame in frames]
        return b"]\x94(" + b"".join(parts) + b"e"

    def new_frame(self, frame: Record) -> bytes:
        self.lasting[id(frame)] = self.memoize()
        fields = (self.scalar(key) + self.value(value) for key, value in frame.items())
        return b"}\x94(" + b"".join(fields) + b"u"


def clearing(segments: list[Record], time_us: int) -> Iterator[Record]:
    """The events of freeing every block and then calling empty_cache."""

    def event(action: str, address: int, size: int, segment: Record) -> Record:
        fields = {"addr": address, "size": size, "stream": segment["stream"], "time_us": time_us}
        return {"action": action, **fields}

    frees = {
        "active_allocated": ("free_requested", "free_completed"),
        "active_pending_free": ("free_completed",),
    }
    for segment in segments:
        for block in segment["blocks"]:
            for action in frees.get(block["state"], ()):
                yield event(action, block["address"], block["requested_size"], segment)

    # PyTorch releases the large pool and then the small one, each in its search order.
    def order(segment: Record) -> tuple[bool, int, int, int]:
        is_small = segment["segment_type"] == "small"
        return is_small, segment["stream"], segment["total_size"], segment["address"]

    for segment in sorted(segments, key=order):
        yield event("segment_free", segment["address"], segment["total_size"], segment)


def repeats(snapshot: Record, device: int, scale: int, encoder: Encoder) -> Iterator[Record]:
    history = snapshot["device_traces"][device]
    segments = [segment for segment in snapshot["segments"] if segment["device"] == device]
    signs = {"segment_alloc": 1, "segment_free": -1}
    made = sum(signs.get(event["action"], 0) * event["size"] for event in history)
    is_special = any(s["is_expandable"] or any(s["segment_pool_id"]) for s in segments)
    if is_special or made != sum(segment["total_size"] for segment in segments):
        sys.exit("--scale needs a whole history with no private pools or expandable segments")
    if not history:
        return
    end_us = history[-1]["time_us"]
    period_us = end_us - history[0]["time_us"] + 1
    for repeat in range(scale):
        encoder.stacks.clear()
        for event in history:
            yield {**event, "time_us": event["time_us"] + repeat * period_us}
        if repeat < scale - 1:
            yield from clearing(segments, end_us + repeat * period_us)


def write_scaled(original: Path, scale: int, target: Path) -> None:
    with original.open("rb") as file:
        snapshot = pickle.load(file)
    encoder = Encoder()
    with target.open("wb") as out:
        out.write(b"\x80\x04}(")
        for key, value in snapshot.items():
            if key != "device_traces":
                out.write(encoder.scalar(key) + encoder.value(value))
        out.write(encoder.scalar("device_traces") + b"](")
        for device in range(len(snapshot["device_traces"])):
            out.write(b"](")
            for count, event in enumerate(repeats(snapshot, device, scale, encoder), 1):
                out.write(encoder.record(event) + (b"" if count % 1000 else b"e("))
            out.write(b"e")
        out.write(b"eu.")


def scaled(original: Path, scale: int, target: Path) -> Path:
    # In a child, as this process's own size would count in the peak of every later command.
    writer = multiprocessing.Process(target=write_scaled, args=(original, scale, target))
    writer.start()
    writer.join()
    if writer.exitcode != 0:
        sys.exit("could not write the longer file")
    return target


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("snapshot", type=Path, help="a pickle: plain, gzip or xz")
    parser.add_argument("--runs", type=int, default=3, help="runs of each; the median is shown")
    parser.add_argument("--scale", type=int, default=1, help="also run on this many repeats")
    parser.add_argument("--keep", type=Path, help="where to leave the longer file")
    parser.add_argument("--page", type=Path, help="a report that the command writes")
    parser.add_argument("command", nargs="+", help="the command to time, after --")
    options = parser.parse_args()
    if not shutil.which(options.command[0]):
        parser.error("give a command that exists after --")
    if not options.snapshot.is_file():
        parser.error(f"{options.snapshot} is not a file")
    if min(options.runs, options.scale) < 1:
        parser.error("--runs and --scale must be at least 1")
    return options


def main() -> None:
    options = parse_arguments()
    command = options.command
    with tempfile.TemporaryDirectory() as folder:
        plain = unpacked(options.snapshot, Path(folder))
        print(f"{options.snapshot.name}: {plain.stat().st_size / 1e6:.0f} MB", flush=True)
        pairs = [(time_pickle(plain), time_command(command, plain)) for _ in range(options.runs)]
        their_seconds, their_mib = report("pickle.load", [pair[0] for pair in pairs])
        seconds, peak_mib = report("command", [pair[1] for pair in pairs])
        speed, memory = their_seconds / seconds, peak_mib / their_mib
        print(f"{speed:.1f} times as fast, in {memory:.0%} of the memory")
        if options.page:
            print(f"{options.page.name}: {options.page.stat().st_size / 1e6:.1f} MB", flush=True)
            opened = [time_page(options.page) for _ in range(options.runs)]
            report("Chromium in all", opened)
            report("the page alone", [without_start(each) for each in opened])
        if options.scale > 1:
            sys.stdout.flush()
            long = scaled(plain, options.scale, options.keep or Path(folder, "long.pickle"))
            runs = [time_command(command, long) for _ in range(options.runs)]
            long_seconds, long_mib = report(f"command, x{options.scale}", runs)
            print(
                f"{long.stat().st_size / plain.stat().st_size:.1f} times the bytes take "
                f"{long_seconds / seconds:.1f} times the time "
                f"and {long_mib / peak_mib:.1f} times the memory"
            )


if __name__ == "__main__":
    main()
