#!/usr/bin/env python3
"""Checks what `explain` says from each recording against the real runs of the same workload.

Usage: advice_on_corpus.py FOLDER [VRAMSIM]

FOLDER is as for predictions.py, with WORKLOAD.VARIANT.pickle.xz for each real run. A workload
counts if it has an expandable variant. Each of its recordings is explained at each size that it
really ran in. A claim is checked if a real run has its settings and that size. Advice from a
recording that ends in an OOM also holds if the real run failed later; those are counted apart. It
exits with 1 if a claim that was made without doubt is wrong.
"""

import json
import subprocess
import sys
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

# The whole card, less what CUDA takes.
CARD = "--gpu=H100"
# Two real runs of one job differ by up to this share.
NOISE = 0.035

Json = dict[str, Any]


@dataclass
class RealRun:
    """What PyTorch reported of one run."""

    peak: int
    fits: bool
    requests: int


@dataclass
class Claim:
    """Something that an answer says, and whether the real run bore it out."""

    kind: str
    conf: str
    held: bool
    doubted: bool = False
    failed_later: bool = False


def real_run(facts: Json) -> RealRun:
    """Reads a run's statistics."""
    stats = facts["memory_stats"]
    peak, requests = stats["reserved_bytes.all.peak"], stats["allocation.all.allocated"]
    return RealRun(peak, stats["num_ooms"] == 0, requests)


def advice_claims(
    advice: Json, source: Json, real: dict[str, RealRun], is_capped: bool
) -> Iterator[Claim | None]:
    """The claim that a piece of advice makes, or None if no real run can judge it."""
    kind, conf = advice["kind"], advice.get("conf", "")
    doubted = advice.get("is_partial", False) or advice.get("is_uncertain", False)
    doubted_at_end = doubted or advice.get("ends_in_oom", False)
    run, before = real.get(conf), real.get(source["conf"])
    gets_through = run is not None and (
        run.fits or advice.get("ends_in_oom", False) and run.requests > real_run(source).requests
    )
    if kind in ("tensors-do-not-fit", "no-setting-fits", "no-setting-is-sure", "may-survive"):
        is_sure = kind == "tensors-do-not-fit" or kind == "no-setting-fits" and not doubted
        yield Claim(kind, conf, not any(it.fits for it in real.values()), not is_sure)
    elif kind == "use-settings-to-fit" and run:
        yield Claim(kind, conf, gets_through, doubted, not run.fits)
    elif kind == "use-settings-to-save" and run and before:
        saves = is_capped or run.peak <= before.peak
        yield Claim(kind, conf, gets_through and saves, doubted_at_end, not run.fits)
    elif kind == "keep-settings" and run:
        natives = [it.peak for name, it in real.items() if "Async" not in name]
        is_best = is_capped or run.peak <= min(natives) * (1 + NOISE)
        yield Claim(kind, conf, gets_through and is_best, doubted_at_end, not run.fits)
    elif "conf" in advice or kind == "install":
        yield None


def claims(answer: Json, source: Json, real: dict[str, RealRun], cap: int) -> list[Claim | None]:
    """Those of the advice, and then the verdict on each remedy that was really run."""
    found = [it for one in answer["advice"] for it in advice_claims(one, source, real, cap > 0)]
    for remedy in answer["remedies"]:
        if cap and (run := real.get(remedy["conf"])):
            doubted = remedy["borderline"] or remedy["verdict"] == "fits-so-far"
            found.append(Claim("verdict", remedy["conf"], remedy["fits"] == run.fits, doubted))
    return found


def check(program: str, folder: Path, workload: str) -> Iterator[tuple[str, Claim | None]]:
    """Every claim from every recording of one workload."""
    paths = sorted(folder.glob(f"{workload}.*.json"))
    runs = {path.stem: json.loads(path.read_text()) for path in paths}
    runs = {name: facts for name, facts in runs.items() if not facts.get("batch")}
    by_cap: dict[int, dict[str, RealRun]] = {}
    for facts in runs.values():
        if not facts.get("leave_mib"):
            by_cap.setdefault(facts["cap_mib"] or 0, {})[facts["conf"]] = real_run(facts)
    for name, source in runs.items():
        recording = folder / f"{name}.pickle.xz"
        for cap, real in by_cap.items() if recording.exists() else ():
            size = f"--limit={cap}MiB" if cap else CARD
            command = [program, "explain", "--json", str(recording), size]
            answer = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
            yield from ((f"{name} {size}", it) for it in claims(answer, source, real, cap))


def main() -> None:
    """Prints each claim that failed, and the counts."""
    if len(sys.argv) not in (2, 3):
        sys.exit(__doc__)
    folder, program = Path(sys.argv[1]), (sys.argv[2:] or ["target/release/vramsim"])[0]
    workloads = sorted(path.name.split(".")[0] for path in folder.glob("*.expandable.json"))
    if not workloads:
        sys.exit(f"{folder} has no WORKLOAD.expandable.json")
    counts: Counter[tuple[str, str]] = Counter()
    for workload in workloads:
        for question, claim in check(program, folder, workload):
            if claim is None:
                counts["advice", "with no real run"] += 1
                continue
            held = "held, though the real run failed later" if claim.failed_later else "held"
            result = held if claim.held else "failed, in doubt" if claim.doubted else "WRONG"
            counts["verdicts" if claim.kind == "verdict" else "advice", result] += 1
            if not claim.held:
                print(f"{result:17} {question}: {claim.kind} {claim.conf}", flush=True)
    for (what, result), count in sorted(counts.items()):
        print(f"{count:5} {what} {result}")
    sys.exit(any(result == "WRONG" for _, result in counts))


if __name__ == "__main__":
    main()
