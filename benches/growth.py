#!/usr/bin/env python3
"""Shows how the time of each answer grows with each dimension of a recording.

Usage: growth.py [VRAMSIM [KIND...]]

It writes each kind of recording at two sizes, one ten times the other, and prints the CPU time of
each command on both. It exits with 1 if any takes more than twenty times as long.
"""

import pickle
import resource
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

SEGMENT = 2 << 20
MOST_RATIO = 20
# What there is a lot of, and how much of it the smaller recording has.
KINDS = {
    "events": 30_000,
    "live": 5_000,
    "stacks": 5_000,
    "segments": 1_000,
    "ooms": 300,
    "streams": 300,
    "pools": 300,
    "steps": 1_000,
}


@dataclass
class Segment:
    """A small segment, with the size of each block in use by its offset."""

    address: int
    stream: int
    pool: int
    blocks: dict[int, int] = field(default_factory=dict)

    def dump(self) -> dict[str, Any]:
        """As a snapshot lists it."""
        blocks, end = [], 0
        for offset, size in [*sorted(self.blocks.items()), (SEGMENT, 0)]:
            parts = [(end, offset - end, "inactive"), (offset, size, "active_allocated")]
            blocks += [
                {"address": self.address + at, "size": n, "requested_size": n, "state": state}
                for at, n, state in parts
                if n
            ]
            end = offset + size
        return {
            "device": 0,
            "address": self.address,
            "total_size": SEGMENT,
            "stream": self.stream,
            "segment_type": "small",
            "segment_pool_id": (0, self.pool),
            "blocks": blocks,
        }


@dataclass
class Job:
    """A history that PyTorch's allocator could have made."""

    events: list[dict[str, Any]] = field(default_factory=list)
    segments: list[Segment] = field(default_factory=list)
    marks: list[dict[str, Any]] = field(default_factory=list)

    def log(self, action: str, size: int, stream: int = 0, line: int = 1, **more: int) -> None:
        """Adds an event."""
        frames = [{"filename": "/job/model.py", "name": "forward", "line": line}]
        event = {"action": action, "size": size, "stream": stream, "frames": frames}
        self.events.append(event | more | {"time_us": len(self.events)})

    def alloc(self, size: int, line: int = 1, stream: int = 0, pool: int = 0) -> None:
        """Allocates after the newest block, or else in a new segment."""
        last = self.segments[-1] if self.segments else None
        is_full = last is not None and (len(last.blocks) + 1) * size > SEGMENT
        if last is None or is_full or (last.stream, last.pool) != (stream, pool):
            last = Segment((1 << 46) + len(self.segments) * SEGMENT, stream, pool)
            self.segments.append(last)
            self.log("segment_alloc", SEGMENT, stream, addr=last.address)
        offset = len(last.blocks) * size
        last.blocks[offset] = size
        self.log("alloc", size, stream, line, addr=last.address + offset)

    def free(self, segment: Segment, offset: int) -> None:
        """Frees a block."""
        size = segment.blocks.pop(offset)
        for action in ("free_requested", "free_completed"):
            self.log(action, size, segment.stream, addr=segment.address + offset)


def snapshot(kind: str, count: int, scale: int) -> dict[str, Any]:
    """A recording with `count` of one thing, whose sizes are in proportion to `scale`."""
    job = Job()
    size = scale * {"segments": SEGMENT // 4, "ooms": 1 << 16}.get(kind, 4096)
    for index in range(count // 3 if kind == "events" else count):
        job.alloc(
            size,
            line=index + 1 if kind == "stacks" else 1,
            stream=4096 + 16 * index if kind == "streams" else 0,
            pool=index + 1 if kind == "pools" else 0,
        )
        if kind == "events":
            job.free(job.segments[0], 0)
        if kind == "steps":
            mark = {"name": "Optimizer.step#SGD.step", "device": 0, "time_us": len(job.events)}
            job.marks += [mark | {"stage": stage} for stage in ("START", "END")]
    if kind == "live":
        for segment in job.segments:
            for offset in list(segment.blocks)[::2]:
                job.free(segment, offset)
    for _ in range(count if kind == "ooms" else 0):
        job.log("oom", 64 << 20, device_free=1 << 20)
        job.free(job.segments[-1], max(job.segments[-1].blocks))
        job.alloc(size)
    segments = [segment.dump() for segment in job.segments]
    return {"segments": segments, "device_traces": [job.events], "external_annotations": job.marks}


def cpu_seconds(command: list[str]) -> float:
    """Runs a command that must give an answer."""
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    ran = subprocess.run(command, capture_output=True, text=True, check=False)
    if ran.returncode > 1:
        sys.exit(f"{' '.join(command)}: {ran.stderr}")
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before


def times(program: str, folder: Path, kind: str, count: int) -> dict[str, float]:
    """The time of each command on one recording."""
    two, four = folder / "two.pickle", folder / "four.pickle"
    for path, scale in ((two, 1), (four, 2)):
        recording = snapshot(kind, count, scale)
        path.write_bytes(pickle.dumps(recording))
    reserved = len(recording["segments"]) * SEGMENT
    commands = {
        "explain": [str(two)],
        "tune": [str(two)],
        "whatif": [str(two), f"--capacity={max(reserved // 4, SEGMENT)}"],
        "fit": [f"--batch=2={two}", f"--batch=4={four}", f"--capacity={5 * reserved}"],
    }
    return {name: cpu_seconds([program, name, *words]) for name, words in commands.items()}


def main() -> None:
    """Prints a line for each kind and command."""
    program, worst = (sys.argv[1:] or ["target/release/vramsim"])[0], 0.0
    with tempfile.TemporaryDirectory() as folder:
        for kind in sys.argv[2:] or KINDS:
            small, large = (times(program, Path(folder), kind, KINDS[kind] * n) for n in (1, 10))
            for name, seconds in small.items():
                ratio = large[name] / seconds
                worst = max(worst, ratio)
                print(f"{kind:9} {name:8} {seconds:7.2f} s {large[name]:7.2f} s {ratio:6.1f} times")
    sys.exit(worst > MOST_RATIO)


if __name__ == "__main__":
    main()
