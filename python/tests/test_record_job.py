"""The `job` note is the same in each process of a job, and differs from an earlier job's."""

import os
import pickle

import pytest
from vramsim import _record_job

TWO_RANKS = """
import sys, torch, vramsim
with vramsim.record(sys.argv[1] + ".pickle"):
    torch.empty(1 << 20, device="cuda")
"""


def test_the_ranks_of_torchrun_agree_on_a_new_job_each_time(cuda):
    (cuda.folder / "job.py").write_text(TWO_RANKS)
    jobs = []
    for name, ranks in [("first", 2), ("second", 1)]:
        torchrun = ["-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={ranks}"]
        cuda.python(*torchrun, "job.py", name)
        files = cuda.folder.glob(f"{name}*")
        jobs += [pickle.loads(file.read_bytes())["vramsim"]["job"] for file in files]
    assert jobs[0] == jobs[1] != jobs[2]


@pytest.fixture
def job_of(monkeypatch):
    def find(variables, number):
        rank = _record_job.Rank(number, None)
        monkeypatch.setattr(os, "environ", dict(item.split("=") for item in variables.split()))
        return _record_job.current_job(None, rank, _record_job.inherited_job())

    return find


def test_each_hosts_own_launcher_does_not_split_a_job(job_of):
    shared = "WORLD_SIZE=16 MASTER_ADDR=first MASTER_PORT=29500"
    first = job_of(f"{shared} RANK=0 VRAMSIM_RECORD_JOB=a", 0)
    assert first == job_of(f"{shared} RANK=8 VRAMSIM_RECORD_JOB=b", 8)
    assert first != job_of(f"{shared} RANK=0 WORLD_SIZE=8", 0)


def test_a_schedulers_steps_are_jobs(job_of):
    step = "SLURM_JOB_ID=7 SLURM_NTASKS=2 SLURM_STEP_ID={} SLURM_PROCID={}".format
    assert job_of(step(0, 0), 0) == job_of(step(0, 1), 1) != job_of(step(1, 1), 1)


def test_ranks_on_one_host_belong_to_the_job_of_their_parent(job_of):
    assert job_of("MASTER_ADDR=localhost LOCAL_RANK=1 VRAMSIM_RECORD_JOB=a", 1) == "a"


def test_ranks_that_were_started_one_by_one_agree_or_note_no_job(job_of):
    shared = "WORLD_SIZE=2 MASTER_ADDR=localhost MASTER_PORT=29500"
    assert job_of(f"{shared} RANK=0", 0) == job_of(f"{shared} RANK=1", 1) is not None
    assert job_of(shared, 1) is None


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({"RANK": "0", "WORLD_SIZE": "8", "SLURM_NTASKS": "2"}, (0, 8)),
        ({"SLURM_PROCID": "1", "SLURM_NTASKS": "2"}, (1, 2)),
        ({"SLURM_PROCID": "3"}, (3, None)),
        ({"RANK": "1", "WORLD_SIZE": "many"}, (1, None)),
    ],
)
def test_the_world_size_is_that_of_the_ranks_own_launcher(monkeypatch, variables, expected):
    monkeypatch.setattr(os, "environ", variables)
    assert _record_job.current_rank() == expected
