#!/usr/bin/env python3
"""Predicts real runs from each workload's default recording, and prints how far off that is.

Usage: predictions.py FOLDER [VRAMSIM]

FOLDER holds WORKLOAD.VARIANT.json for each real run, with its settings, limit and final
memory_stats(), and WORKLOAD.default.pickle.xz. A workload counts if it has a tight variant.
It exits with 1 if a target is missed.
"""

import json
import statistics
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

MIB = 1 << 20
PEAK = "reserved_bytes.all.peak"
OTHER_SETTINGS = ("expandable", "split128", "roundup4", "mixed")


@dataclass
class Case:
    """One real run and its prediction."""

    workload: str
    variant: str
    real_peak: int
    really_fits: bool
    peak: int
    low: int
    high: int
    fits: bool
    borderline: bool

    @property
    def error(self) -> float:
        """How far the predicted peak is from the real one, as a share of it."""
        return abs(self.peak / self.real_peak - 1)


def predict(program: str, real_file: Path) -> Case:
    """Asks whatif for the run that a file describes."""
    workload, variant = real_file.name.split(".")[:2]
    real = json.loads(real_file.read_text())
    recording = real_file.with_name(f"{workload}.default.pickle.xz")
    command = [program, "whatif", str(recording), "--json", "--conf", real["conf"]]
    if real["cap_mib"]:
        command += ["--limit", f"{real['cap_mib']}MiB"]
    ran = subprocess.run(command, capture_output=True, text=True, check=False)
    if ran.returncode > 1:
        sys.exit(ran.stderr)
    answer = json.loads(ran.stdout)["devices"][0]
    stats = real["memory_stats"]
    low, high = answer["peak_reserved_range"]
    peak, fits, borderline = answer["memory_stats"][PEAK], answer["fits"], answer["borderline"]
    really_fits = stats["num_ooms"] == 0
    return Case(workload, variant, stats[PEAK], really_fits, peak, low, high, fits, borderline)


def print_table(cases: list[Case]) -> None:
    """Prints one line for each run."""
    print(f"{'run':36} {'real MiB':>9} {'predicted':>9} {'range':>13} {'error':>7}  fits")
    for case in cases:
        span = f"{case.low // MIB}-{case.high // MIB}"
        verdict = "right" if case.fits == case.really_fits else "WRONG"
        fits = f"{case.really_fits}, {verdict}{', borderline' if case.borderline else ''}"
        print(
            f"{case.workload + '.' + case.variant:36} {case.real_peak // MIB:9} "
            f"{case.peak // MIB:9} {span:>13} {case.error:7.2%}  {fits}"
        )


def check(name: str, value: float, target: float, is_floor: bool = False) -> bool:
    """Prints a figure beside its target."""
    is_met = value >= target if is_floor else value <= target
    bound = "at least" if is_floor else "at most"
    print(f"{name:46} {value:7.2%}  ({bound} {target:.2%}{'' if is_met else ': MISSED'})")
    return is_met


def main() -> None:
    """Prints the table and the summary."""
    if len(sys.argv) not in (2, 3):
        sys.exit(__doc__)
    folder, program = Path(sys.argv[1]), (sys.argv[2:] or ["target/release/vramsim"])[0]
    workloads = sorted(path.name.split(".")[0] for path in folder.glob("*.tight.json"))
    if not workloads:
        sys.exit(f"{folder} has no WORKLOAD.tight.json")

    def cases_of(*patterns: str) -> list[Case]:
        files = (sorted(folder.glob(f"{w}.{p}.json")) for w in workloads for p in patterns)
        return [predict(program, file) for group in files for file in group]

    native, pooled = cases_of(*OTHER_SETTINGS), cases_of("async")
    capped = cases_of("cap*", "tight*")
    print_table(native + pooled + capped)
    print(f"\n{len(native)} native, {len(pooled)} cudaMallocAsync and {len(capped)} capped runs")
    mean, median = statistics.fmean, statistics.median
    wrong = mean(c.fits != c.really_fits and not c.borderline for c in capped)
    in_range = mean(c.low <= c.real_peak <= c.high for c in native)
    width = mean((c.high - c.low) / c.peak for c in native)
    results = [
        check("native: median error", median(c.error for c in native), 0.001),
        check("native: mean error", mean(c.error for c in native), 0.0075),
        check("native: real peak within the range", in_range, 0.85, is_floor=True),
        check("native: mean width of the range", width, 0.04),
        check("cudaMallocAsync: median error", median(c.error for c in pooled), 0.1),
        check("capped: wrong and not borderline", wrong, 0),
        check("capped: borderline", mean(c.borderline for c in capped), 0.1),
    ]
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
