"""A launched program sees what it would under plain Python. None of this needs torch."""

import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest
import vramsim
from samples import VRAMSIM, command, python, run

NOTE = "note: the program did not import torch"
SHOW = """
import os, signal, sys
print(sys.argv, __name__, __file__, sys.path, sys.flags, sys.warnoptions, sys.stdin.read())
print(sys.stdout.write_through, [signal.getsignal(each) for each in (2, 13, 15)])
print(getattr(sys.modules.get("sitecustomize"), "MARK", None), "vramsim" in sys.modules)
try:
    os.wait()
except ChildProcessError:
    print("no children")
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TMPDIR", tempfile.mkdtemp(dir=tmp_path))


def write(name, text):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text(text)


def before_note(done):
    return done.returncode, done.stdout, done.stderr.partition(NOTE)[0]


@pytest.mark.parametrize(
    "program", [["job/train.py"], ["-m", "job.train"], ["job"], ["job/no_suffix"], ["caf\udce9.py"]]
)
def test_a_program_cannot_tell(program):
    for name in ["job/train.py", "job/__main__.py", "job/no_suffix", "caf\udce9.py"]:
        write(name, SHOW)
    words = [*program, "--help", "--json", "", "a b", "\udcff", "--", "-o"]
    launched = command("record", "--", *words, input="typed")
    assert before_note(launched) == before_note(python(*words, input="typed"))


@pytest.mark.parametrize(
    ("options", "start"),
    [
        (["-u", "-W", "error"], ["-u", "-W", "error", "-m", "vramsim"]),
        (["-uO"], ["-uOm", "vramsim"]),
        (["-u"], ["-umvramsim"]),
        ([], ["-mvramsim"]),
    ],
)
def test_the_interpreters_options_carry_over(options, start):
    write("train.py", SHOW)
    launched = python(*start, "record", "train.py", input="")
    assert launched.stdout == python(*options, "train.py", input="").stdout


@pytest.mark.parametrize(
    "source",
    [
        "raise SystemExit(7)",
        "def step(): 1 / 0\nstep()",
        "this is not Python",
        "import os; os._exit(3)",
        "import os; os.kill(os.getpid(), 15)",
        "raise KeyboardInterrupt",
    ],
)
def test_it_ends_as_it_would(source):
    write("train.py", source)
    launched = command("record", "train.py", status=None)
    assert launched.returncode
    assert before_note(launched) == before_note(python("train.py", status=None))


def test_a_signal_to_the_launcher_reaches_the_program():
    write(
        "train.py",
        "import signal, sys\nsignal.signal(signal.SIGUSR1, lambda *_: sys.exit(42))\n"
        "print(flush=True)\nsys.stdin.read()",
    )
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen([*VRAMSIM, "record", "train.py"], **pipes) as process:
        process.stdout.readline()
        process.send_signal(signal.SIGUSR1)
        assert process.wait(60) == 42


def test_another_command_gets_the_usual_signals():
    done = command("record", "--", "sh", "-c", "yes | head -n 1")
    assert before_note(done) == (0, "y\n", "")


def test_an_existing_sitecustomize_still_runs(monkeypatch):
    write("site/sitecustomize.py", "MARK = 'theirs'")
    write("train.py", SHOW)
    entries = [os.path.abspath("site"), *filter(None, [os.environ.get("PYTHONPATH")])]
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(entries))
    launched = command("record", "train.py", input="")
    assert "theirs" in launched.stdout
    assert launched.stdout == python("train.py", input="").stdout


@pytest.mark.parametrize(
    "program",
    [
        ["-c", "import importlib.util; assert importlib.util.find_spec('torch').origin"],
        ["sh", "-c", f"PYTHONPATH=. {sys.executable} -c 'import torch'"],
        [*VRAMSIM, "record", "--", "true"],
    ],
)
def test_a_program_that_was_never_reached_gets_one_note(program):
    write("torch.py", "")
    assert command("record", "--", *program).stderr.count(NOTE) == 1
    assert not os.listdir(os.environ["TMPDIR"]) and not os.path.exists("run.pickle")


def test_the_note_waits_for_a_script_that_redirects_descriptors():
    script = "exec 3>&- 4>&- 5>&- 6>&-; sleep 1; echo last >&2"
    assert command("record", "--", "sh", "-c", script).stderr.startswith(f"last\n{NOTE}")


def test_nothing_lingers_when_the_standard_streams_are_closed():
    run("sh", "-c", 'exec "$@" <&- 2>&-', "sh", *VRAMSIM, "record", "--", "true")
    deadline = time.monotonic() + 60
    while os.listdir(os.environ["TMPDIR"]):
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.mark.parametrize("launcher", ["run", "record"])
def test_a_failure_to_start_stops_even_a_program_that_catches_everything(launcher):
    write("torch.py", "__version__ = '0.1'")
    write("train.py", "print('before')\ntry:\n    import torch\nexcept:\n    pass\nprint('after')")
    done = command(launcher, "train.py", status=2)
    assert done.stdout == "before\n"
    assert done.stderr.startswith("vramsim: error: ") and NOTE not in done.stderr


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["record", "absent.py"], "cannot run absent.py: there is no such file"),
        (["record", "--", "absent-command"], "no such file or command"),
        (["record", "--", "."], "a folder with no __main__.py"),
        (["record", "--", "./train.sh"], "not executable"),
        (["record", "--", "./garbage"], "cannot run ./garbage: "),
        (["record", "-o", "absent/run.pickle", "train.py"], "cannot record to absent/run.pickle"),
        (["record", "-o", "train.py", "train.py"], "train.py is part of the program"),
        (["run", "--conf", "bogus:1", "train.py"], "--conf: "),
    ],
)
def test_a_mistake_is_found_before_the_program_starts(words, cause):
    for name in ["train.py", "train.sh", "garbage"]:
        write(name, "print('started')")
    os.chmod("garbage", 0o755)
    done = command(*words, status=2)
    assert done.stderr.startswith("error: ") and cause in done.stderr and NOTE not in done.stderr
    assert not done.stdout


def test_bad_settings_in_the_environment_are_found_too(monkeypatch):
    monkeypatch.setenv("VRAMSIM_ALLOC_CONF", "bogus:1")
    assert "VRAMSIM_ALLOC_CONF: " in command("run", "--", "true", status=2).stderr


def test_a_python_that_would_ignore_the_launcher_is_refused():
    home = Path(vramsim.__file__).parents[1]
    done = python("-E", "-m", "vramsim", "record", "--", "-c", "1", cwd=home, status=2)
    assert "-E, -I and -S" in done.stderr
