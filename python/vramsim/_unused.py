"""The note for a launched program that ends without any of its processes importing torch.

The launcher is replaced by the program, which need not be Python, so a detached process watches.
It ends as soon as torch is imported.
"""

import contextlib
import os
import select
import signal
import sys
import tempfile
from collections.abc import Iterator

# Names a file, which sitecustomize.py removes in the first process to import torch.
_TOKEN_VARIABLE = "VRAMSIM_LAUNCH_TOKEN"
_CHECK_PERIOD_SECONDS = 0.2
# Clear of the low numbers that shell scripts redirect.
_LEAST_DESCRIPTOR = 100
# A container may allow a billion, which an old kernel closes one by one.
_MOST_DESCRIPTORS = 1 << 16


@contextlib.contextmanager
def watched(environment: dict[str, str], installs: bool) -> Iterator[None]:
    """Watches the program that replaces this process inside the context, in `environment`."""
    # If another launcher started this one, its watcher is enough.
    if not os.path.exists(environment.get(_TOKEN_VARIABLE, "")):
        effect = "it did not run on vramsim's allocator" if installs else "nothing was recorded"
        # The program still runs if the watcher cannot start.
        with contextlib.suppress(OSError):
            environment[_TOKEN_VARIABLE] = _start_watcher(effect)
    try:
        yield
    finally:
        # Reached only if the program failed to start, and then the error is enough.
        with contextlib.suppress(KeyError, OSError):
            os.unlink(environment[_TOKEN_VARIABLE])


def _start_watcher(effect: str) -> str:
    import fcntl

    # The program inherits the writing end, so the pipe closes when the program has ended.
    ended, writer = os.pipe()
    fcntl.fcntl(writer, fcntl.F_DUPFD, _LEAST_DESCRIPTOR)
    os.close(writer)
    descriptor, token = tempfile.mkstemp(prefix="vramsim-")
    os.close(descriptor)
    # Forked twice, so that the program has no child that it did not start.
    if not (child := os.fork()):
        try:
            if not os.fork():
                _watch(ended, token, effect)
        finally:
            os._exit(0)
    with contextlib.suppress(ChildProcessError):
        os.waitpid(child, 0)
    return token


def _watch(ended: int, token: str, effect: str) -> None:
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT):
        signal.signal(number, signal.SIG_IGN)
    # Any other open pipe would keep its reader waiting for us.
    os.dup2(ended, 0)
    os.closerange(1, 2)
    os.closerange(3, _MOST_DESCRIPTORS)
    while os.path.exists(token):
        if select.select([0], [], [], _CHECK_PERIOD_SECONDS)[0]:
            # This raises if torch was imported at the last moment.
            os.unlink(token)
            print(
                f"note: the program did not import torch on this machine, so {effect}.\n"
                "If it did, it replaced PYTHONPATH, or ran Python with -E, -I or -S; "
                "put vramsim after that point.",
                file=sys.stderr,
                flush=True,
            )
