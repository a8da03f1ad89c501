"""Lets a last write happen between SIGTERM and the end of the process.

A Python handler runs only when the main thread does, and a rank that is told to stop is often
waiting for a dead one inside a collective. So a thread does the writing, woken by Python's wake-up
descriptor, and the process then dies of the signal as it would have.
"""

import contextlib
import ctypes
import os
import signal
import threading
from collections.abc import Callable

# A write can wait for ever behind a hung GPU, and the process must still end.
_DEADLINE_SECONDS = 60
_STOP = b"\0"


class Watch:
    """Calls `write` on SIGTERM, unless the program has a handler of its own."""

    def __init__(self, write: Callable[[], None], is_writing_here: Callable[[], bool]) -> None:
        self._write = write
        self._is_writing_here = is_writing_here
        self._reader, self._writer = os.pipe()
        os.set_blocking(self._writer, False)
        self._thread = threading.Thread(target=self._wait, name="vramsim-sigterm", daemon=True)
        self._thread.start()
        signal.signal(signal.SIGTERM, self._handle)
        self._swap_wakeup(-1, self._writer)

    @staticmethod
    def _swap_wakeup(expected: int, new: int) -> None:
        # An event loop may own the descriptor, and then keeps it.
        if (found := signal.set_wakeup_fd(new)) != expected:
            signal.set_wakeup_fd(found)

    def _is_in_charge(self) -> bool:
        # A later handler may call this one, but whether the process ends is then its decision.
        return signal.getsignal(signal.SIGTERM) == self._handle

    def _handle(self, number: int, _frame: object) -> None:
        if self._is_in_charge():
            os.write(self._writer, bytes([number]))
            if not self._is_writing_here():
                self._thread.join()

    def _wait(self) -> None:
        while (received := os.read(self._reader, 1)) not in (_STOP, b""):
            if received[0] == signal.SIGTERM and self._is_in_charge():
                return self._write_and_die()
        return None

    def _write_and_die(self) -> None:
        # `signal.signal` refuses other threads. From here a second SIGTERM ends the process.
        ctypes.CDLL(None).signal(signal.SIGTERM, None)
        has_deadline = signal.getsignal(signal.SIGALRM) == signal.SIG_DFL
        if has_deadline:
            signal.alarm(_DEADLINE_SECONDS)
        try:
            self._write()
        finally:
            os.kill(os.getpid(), signal.SIGTERM)
            # Process 1 of a container ignores the signal, and the alarm must not end it later.
            if has_deadline:
                signal.alarm(0)

    def end(self) -> None:
        """Puts the signal back as it was. Only the main thread may."""
        if self._thread.is_alive():
            os.write(self._writer, _STOP)
            self._thread.join()
        self.disown()

    def disown(self) -> None:
        self._swap_wakeup(self._writer, -1)
        if self._is_in_charge():
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
        os.close(self._reader)
        os.close(self._writer)


_watch: Watch | None = None
_forking = threading.local()


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def start(write: Callable[[], None], is_writing_here: Callable[[], bool]) -> None:
    global _watch
    is_free = os.name == "posix" and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    if _watch is None and is_free and _is_main_thread():
        _watch = Watch(write, is_writing_here)


def stop() -> None:
    global _watch
    if _watch and _is_main_thread():
        _watch.end()
        _watch = None


def _before_fork() -> None:
    # The child shares the wake-up descriptor at first, so its SIGTERM would wake the parent.
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM]) if _watch else None


def _after_fork() -> None:
    if (mask := getattr(_forking, "mask", None)) is not None:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _in_child() -> None:
    global _watch
    if _watch:
        with contextlib.suppress(ValueError, OSError):
            _watch.disown()
    _watch = None
    _after_fork()


if os.name == "posix":
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_in_child)
