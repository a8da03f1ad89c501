"""The `vramsim` command, as the pip package carries it."""

import importlib.metadata
import json
import os
import re
import shutil
import signal
import subprocess
import sysconfig

import pytest
import samples
import vramsim
from samples import VRAMSIM, command

OOM = samples.path("experts.small_card_expandable")


@pytest.fixture
def distribution():
    try:
        return importlib.metadata.distribution("vramsim")
    except importlib.metadata.PackageNotFoundError:
        pytest.skip("needs an installed wheel, and this is a build in place")


def test_the_console_script_is_the_same_command(distribution):
    script = shutil.which("vramsim", path=sysconfig.get_path("scripts"))
    assert samples.run(script, "explain", OOM).stdout == command("explain", OOM).stdout
    assert samples.run(script, "record", "--", "-c", "exit(7)", status=None).returncode == 7


def test_the_wheel_is_complete(distribution):
    metadata = distribution.metadata
    assert (metadata["Version"], metadata["License-Expression"]) == (
        vramsim.__version__,
        "Apache-2.0",
    )
    assert metadata.json["description"].startswith("# vramsim")
    assert not distribution.requires
    assert {"LICENSE", "py.typed", "_native.pyi"} <= {file.name for file in distribution.files}


def test_the_exit_status_is_the_answer():
    assert command("explain", OOM).stdout.startswith("Out of memory")
    assert "max_split_size_mb:64" in command("config", "max_split_size_mb=64", status=1).stdout
    assert command("replay", "absent", status=2).stderr.startswith("error: absent: ")
    assert "Usage: vramsim" in command(status=2).stderr


def test_help_lists_the_launchers_and_the_version_is_the_packages():
    assert {"run", "record", "explain"} <= set(
        re.findall(r"^  (\w+)", command("--help").stdout, re.M)
    )
    assert command("--version").stdout == f"vramsim {vramsim.__version__}\n"


def test_a_path_need_not_be_utf_8(tmp_path):
    path = shutil.copy(OOM, tmp_path / os.fsdecode(b"caf\xe9.pickle.xz"))
    assert command("replay", path).stdout == command("replay", OOM).stdout


def test_a_reader_that_has_gone_is_no_error():
    read, write = os.pipe()
    os.close(read)
    done = subprocess.run([*VRAMSIM, "explain", OOM], stdout=write, stderr=subprocess.PIPE)
    os.close(write)
    assert (done.returncode, done.stderr) == (0, b"")


def test_ctrl_c_stops_it_at_once_and_quietly(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with (
        subprocess.Popen(
            [*VRAMSIM, "replay", pipe],
            stderr=subprocess.PIPE,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        ) as process,
        open(pipe, "w"),
    ):
        process.send_signal(signal.SIGINT)
        assert (process.wait(60), process.stderr.read()) == (-signal.SIGINT, b"")


def test_conform_starts_copies_of_itself():
    report = json.loads(command("conform", "--on=sim", "--only=process/", "--json").stdout)
    left = {case["name"].split("/")[1] for case in report["cases"] if case["status"] != "passed"}
    assert report["passed"] and left == {"library_unloaded_under_a_block"}


def test_scenarios_have_their_own_command():
    scenario = next((samples.FOLDER / "../../sim/scenarios/incidents").glob("*.scenario"))
    assert " 0 failed" in command("scenario", scenario).stdout
    assert "`vramsim scenario`" in command("run", scenario, status=2).stderr
