"""Which job a process belongs to, and its rank in it.

The `job` note keeps an earlier job's files out of an answer. Two processes of one job must never
get different ones, so each source is used only where all of them see it.
"""

import datetime
import functools
import hashlib
import multiprocessing
import os
import sys
import uuid
from typing import Any, NamedTuple

# The job of the process that began to record, for the processes that it starts.
JOB_VARIABLE = "VRAMSIM_RECORD_JOB"

# Each launcher's variables for the rank and for the number of ranks, the most reliable first.
_RANK_VARIABLES = (
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("LOCAL_RANK", "WORLD_SIZE"),
    ("SLURM_PROCID", "SLURM_NTASKS"),
)
# What launchers and schedulers give every rank alike, on every host.
_SHARED_VARIABLES = (
    "MASTER_PORT",
    "SLURM_JOB_ID",
    "SLURM_STEP_ID",
    "SLURM_RESTART_COUNT",
    "PBS_JOBID",
    "LSB_JOBID",
    "PMIX_NAMESPACE",
    *sorted({count_name for _, count_name in _RANK_VARIABLES}),
)
_THIS_HOST = ("localhost", "127.0.0.1", "::1")
_STORE_TIMEOUT = datetime.timedelta(seconds=5)


class Rank(NamedTuple):
    """A process's place among several."""

    number: int
    world_size: int | None


def _launched_rank() -> Rank | None:
    for rank_name, count_name in _RANK_VARIABLES:
        rank = os.environ.get(rank_name, "")
        if rank.isdecimal():
            count = os.environ.get(count_name, "1" if rank_name == "SLURM_PROCID" else "")
            if (int(rank), count) == (0, "1"):
                return None
            is_count = count.isdecimal() and int(count) > int(rank)
            return Rank(int(rank), int(count) if is_count else None)
    return None


def current_rank() -> Rank | None:
    """This process's rank, if it is one of several."""
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        world_size = int(distributed.get_world_size())
        return Rank(int(distributed.get_rank()), world_size) if world_size > 1 else None
    return _launched_rank()


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]


def _of_shared_variables() -> str:
    return _digest(repr([os.environ.get(name) for name in _SHARED_VARIABLES]).encode())


def inherited_job() -> str:
    """The job of this process and of its descendants, if all ranks are on one host."""
    if job := os.environ.get(JOB_VARIABLE):
        return job
    if _launched_rank() is not None:
        return _of_shared_variables()
    # A random key, which `multiprocessing` hands to each child.
    return _digest(multiprocessing.current_process().authkey)


@functools.cache
def _agreed_through_torchrun(torch: Any) -> str | None:
    """The first rank to ask puts its proposal in the store that torchrun keeps for all hosts."""
    key = f"vramsim/job/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}"
    try:
        address, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        store = torch.distributed.TCPStore(address, port, timeout=_STORE_TIMEOUT)
        return _digest(store.compare_set(key, "", uuid.uuid4().hex))
    except (KeyError, ValueError, RuntimeError):
        return None


def current_job(torch: Any, rank: Rank | None, inherited: str) -> str | None:
    """The `job` note, or None where the job's other processes might choose another."""
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        return _agreed_through_torchrun(torch)
    if rank is None:
        return inherited
    if os.environ.get("MASTER_ADDR") not in _THIS_HOST:
        return _of_shared_variables()
    is_started_by_hand = _launched_rank() is None and not multiprocessing.parent_process()
    return None if is_started_by_hand else inherited
