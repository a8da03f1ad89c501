"""The command's answers as functions. Each returns what `--json` prints, as dicts and lists.

A keyword argument is the flag of the same name. A size is bytes, or text such as "24GiB". A trace
is the path of a snapshot or of a folder with one for each rank, or the dict that
`torch.cuda.memory._snapshot()` returns. Bad input raises `vramsim.Error`; an answer of "no" does
not.
"""

from collections.abc import Iterable, Mapping

from ._errors import Error
from ._question import Answer, Evidence, Path, Question, Trace, path_word

Size = int | float | str


def explain(
    *inputs: Evidence,
    capacity: Size | None = None,
    limit: Size | None = None,
    gpu: str | None = None,
    shell: str | None = None,
    device: int | str | None = None,
    torch: str | None = None,
) -> Answer:
    """Says why a job ran out of memory, and what to do.

    Each input is a snapshot (a path, or the dict of `torch.cuda.memory._snapshot()`), the path of
    a log or a folder, the error's text, or the exception itself. The answer's "ooms" has the
    "cause" of each failure.

    `capacity` is the device's memory, as bytes or text such as "24GiB", and `gpu` names a card
    instead. `limit` is the per-process limit. `shell` is the one that remedies are written for, or
    "python". `device` picks one device, and `torch` a release's rules, such as "2.5".
    """
    question = Question(
        "explain", capacity=capacity, limit=limit, gpu=gpu, shell=shell, device=device, torch=torch
    )
    return question.ask(*question.evidence(inputs))


def report(
    *inputs: Evidence,
    output: Path,
    capacity: Size | None = None,
    limit: Size | None = None,
    gpu: str | None = None,
    shell: str | None = None,
    device: int | str | None = None,
    torch: str | None = None,
) -> Answer:
    """Writes the answer of `explain` to `output` as one HTML page. One input must be a snapshot.

    Returns the page's path as "output", and its "verdict".
    """
    question = Question(
        "report", capacity=capacity, limit=limit, gpu=gpu, shell=shell, device=device, torch=torch
    )
    question.add_flag("output", path_word(output))
    return question.ask(*question.evidence(inputs))


def whatif(
    trace: Trace,
    *,
    conf: str | None = None,
    capacity: Size | None = None,
    limit: Size | None = None,
    gpu: str | None = None,
    scale: Mapping[str, float] | None = None,
    drop: str | Iterable[str] | None = None,
    output: Path | None = None,
    device: int | str | None = None,
    torch: str | None = None,
) -> Answer:
    """Runs a snapshot's requests under other settings, on another card, or with blocks scaled.

    `conf` replaces the recorded PYTORCH_CUDA_ALLOC_CONF. `scale` maps call sites to factors, as in
    `{"model.py:120": 0.5}`, and `drop` names sites to leave out. `output` also gets the simulated
    run, as a snapshot. The rest are as for `explain`. Each of the answer's "devices" has "fits".
    """
    question = Question(
        "whatif", conf=conf, capacity=capacity, limit=limit, gpu=gpu, device=device, torch=torch
    )
    if not isinstance(scale, Mapping | None):
        raise Error('scale maps call sites to factors, as in {"model.py:120": 0.5}')
    for site, factor in (scale or {}).items():
        question.add_flag("scale", f"{site}={factor}")
    for dropped in _several(drop):
        question.add_flag("drop", dropped)
    question.add_flag("output", None if output is None else path_word(output))
    return question.ask(question.trace(trace))


def tune(
    trace: Trace,
    *,
    capacity: Size | None = None,
    limit: Size | None = None,
    gpu: str | None = None,
    no_expandable: bool = False,
    no_async: bool = False,
    shell: str | None = None,
    device: int | str | None = None,
    torch: str | None = None,
) -> Answer:
    """Finds the settings under which a job needs the least memory.

    `no_expandable` rules out expandable segments, and `no_async` the cudaMallocAsync back end. The
    rest are as for `explain`. Each of the answer's "devices" has "candidates", best first.
    """
    question = Question(
        "tune", capacity=capacity, limit=limit, gpu=gpu, shell=shell, device=device, torch=torch
    )
    question.add_switch("no-expandable", no_expandable)
    question.add_switch("no-async", no_async)
    return question.ask(question.trace(trace))


def fit(
    batch: Mapping[int, Trace],
    *,
    conf: str | None = None,
    capacity: Size | None = None,
    limit: Size | None = None,
    gpu: str | None = None,
    at: int | Iterable[int] | None = None,
    device: int | str | None = None,
    torch: str | None = None,
) -> Answer:
    """Finds the largest batch that fits, as "max_batch", from recordings at small ones.

    `batch` maps batch sizes to snapshots, as in `{2: "two.pickle", 4: "four.pickle"}`. `at` names
    more batches to predict. The rest are as for `whatif`.
    """
    question = Question(
        "fit", conf=conf, capacity=capacity, limit=limit, gpu=gpu, device=device, torch=torch
    )
    if not isinstance(batch, Mapping) or not batch:
        raise Error('batch maps batch sizes to snapshots, as in {2: "two.pickle"}')
    for size, trace in batch.items():
        question.add_flag("batch", f"{size}={question.trace(trace, f'<batch {size}>')}")
    for other in _several(at):
        question.add_flag("at", other)
    return question.ask()


def diff(first: Trace, second: Trace, *, device: int | str | None = None) -> Answer:
    """Compares two snapshots by call site."""
    question = Question("diff", device=device)
    return question.ask(question.trace(first, "<first>"), question.trace(second, "<second>"))


def replay(
    trace: Trace,
    *,
    conf: str | None = None,
    capacity: Size | None = None,
    limit: Size | None = None,
    device: int | str | None = None,
    torch: str | None = None,
) -> Answer:
    """Runs a snapshot's requests through our allocator, and compares each decision with PyTorch's.

    The keywords are as for `whatif`. Each of the answer's "devices" has "exact".
    """
    question = Question(
        "replay", conf=conf, capacity=capacity, limit=limit, device=device, torch=torch
    )
    return question.ask(question.trace(trace))


def config(
    conf: str | None = None, *, torch: str | None = None, shell: str | None = None
) -> Answer:
    """Says what PyTorch does with a PYTORCH_CUDA_ALLOC_CONF string, by default this process's.

    The answer has "valid", "warnings", and the "corrected" string for one that PyTorch refuses.
    """
    if not isinstance(conf, str | None):
        raise Error(f"wanted a settings string, and got {type(conf).__name__}")
    return Question("config", torch=torch, shell=shell).ask(*_several(conf))


def _several(values: object) -> list[str]:
    if isinstance(values, Iterable) and not isinstance(values, str):
        return list(map(str, values))
    return [] if values is None else [str(values)]
