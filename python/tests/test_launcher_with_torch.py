"""Every process of a launched program gets the allocator or the recording."""

import textwrap

import pytest
import vramsim

# It prints what it finds, as one write so that ranks do not mix their lines.
ALLOCATE = """
import os, sys, torch
def allocate(rank=0):
    kept = torch.empty((rank + 1) << 24, dtype=torch.uint8, device="cuda")
    installer = sys.modules.get("vramsim._install")
    os.write(1, f"{installer and installer.installed_conf()}\\n".encode())
"""
STARTS = {
    "spawn": "torch.multiprocessing.spawn(allocate, nprocs=2)",
    "fork": "torch.multiprocessing.start_processes(allocate, nprocs=2, start_method='fork')",
    # As Lightning does: rank 0 runs the script again.
    "subprocess": """
        os.environ["WORLD_SIZE"] = "2"
        if "LOCAL_RANK" not in os.environ:
            import subprocess
            subprocess.run([sys.executable, __file__], env=os.environ | {"LOCAL_RANK": "1"})
        allocate(int(os.environ.setdefault("LOCAL_RANK", "0")))
    """,
    "torchrun": "allocate(int(os.environ['RANK']))",
}
NATIVE = "backend:native"
RUN = ["-m", "vramsim", "run", "--conf", NATIVE, "--record", "out/run.pickle.gz", "--"]
TORCHRUN = ["--nproc-per-node=2", "--master-addr=127.0.0.1", "--master-port=0"]


def write_job(cuda, body, before=""):
    body = textwrap.indent(textwrap.dedent(body).strip(), "    ")
    (cuda.folder / "job.py").write_text(f"{before}{ALLOCATE}if __name__ == '__main__':\n{body}\n")
    (cuda.folder / "out").mkdir()


def recorded_peaks_mib(cuda):
    devices = [
        each for path in cuda.folder.glob("out/*") for each in vramsim.replay(path)["devices"]
    ]
    return sorted(each["memory_stats"]["requested_bytes.all.peak"] >> 20 for each in devices)


@pytest.mark.parametrize(
    ("start", "words"),
    [
        ("spawn", [*RUN, "job.py"]),
        ("fork", [*RUN, "job.py"]),
        ("subprocess", [*RUN, "-m", "job"]),
        ("torchrun", [*RUN, "torchrun", *TORCHRUN, "job.py"]),
        ("torchrun", ["-m", "torch.distributed.run", *TORCHRUN, *RUN, "job.py"]),
    ],
)
def test_each_rank_is_on_the_allocator_and_recorded(cuda, start, words):
    write_job(cuda, STARTS[start])
    done = cuda.python(*words)
    assert [NATIVE in line for line in done.stdout.splitlines()] == [True, True], done.stderr
    assert recorded_peaks_mib(cuda) == [16, 32]
    assert "did not import" not in done.stderr


def test_a_script_sets_its_own_environment_and_folder_first(cuda):
    before = """import os
os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "max_split_size_mb:64"
os.chdir("/")
"""
    write_job(cuda, "assert not torch.cuda.is_initialized(); allocate(); 1 / 0", before)
    words = ["record", "-o", "out/run.pickle", "--stacks=none", "--max-entries=all", "job.py"]
    done = cuda.python("-m", "vramsim", *words, status=1)
    assert done.stdout == "None\n" and "ZeroDivisionError" in done.stderr
    (device,) = vramsim.replay(cuda.folder / "out/run.pickle")["devices"]
    assert device["memory_stats"]["max_split_size"] == 64 << 20


def test_launchers_nest_and_a_script_may_install_for_itself(cuda):
    write_job(cuda, "allocate()", before="import vramsim\nvramsim.install()\n")
    outer = ["-m", "vramsim", "record", "-o", "out/run.pickle", "--"]
    done = cuda.python(*outer, "-m", "vramsim", "run", "--conf", NATIVE, "job.py")
    assert NATIVE in done.stdout and recorded_peaks_mib(cuda) == [16]
