"""Turns a call from Python into a command line, and runs that."""

import json
import logging
import os
import pickle
import traceback
from collections.abc import Mapping
from typing import Any

from . import _native
from ._errors import Error

Path = str | bytes | os.PathLike[str] | os.PathLike[bytes]
Trace = Path | Mapping[str, Any]
Evidence = Trace | BaseException
Answer = dict[str, Any]

# No longer text is a path, on any system.
_LONGEST_PATH = 4096


class Question:
    """One command, with the inputs that are in memory and not in files."""

    def __init__(self, command: str, **flags: object) -> None:
        self._words = [command]
        self._inputs: list[tuple[str, bytes]] = []
        for name, value in flags.items():
            self.add_flag(name, value)

    def add_flag(self, name: str, value: object) -> None:
        if name == "torch" and isinstance(value, float):
            raise Error('give the release as text, such as "2.10", which as a number is 2.1')
        if value is not None:
            # A device may also be "cuda:1", or a torch.device.
            text = str(value).removeprefix("cuda:") if name == "device" else value
            self._words.append(f"--{name}={text}")

    def add_switch(self, name: str, is_on: bool) -> None:
        if is_on:
            self._words.append(f"--{name}")

    def trace(self, trace: object, name: str = "<snapshot>") -> str:
        """The word that stands for a path or for a snapshot in memory."""
        if not isinstance(trace, Mapping):
            return path_word(trace, "a path or a snapshot")
        try:
            return self._hold(name, pickle.dumps(dict(trace)))
        except Exception as error:
            raise Error(f"{name}: it holds more than a snapshot's plain data: {error}") from error

    def evidence(self, inputs: tuple[object, ...]) -> list[str]:
        """The words for what `explain` takes."""
        if len(inputs) == 1 and isinstance(inputs[0], list | tuple):
            inputs = tuple(inputs[0])
        if not inputs:
            raise Error("give a snapshot, a log, an error message or an exception")
        numbers = [f" {index + 1}" if len(inputs) > 1 else "" for index in range(len(inputs))]
        return list(map(self._one_piece, inputs, numbers))

    def ask(self, *operands: str) -> Answer:
        words = [*self._words, "--", *operands]
        try:
            answer, notes = _native.ask(words, self._inputs)
        except UnicodeError as error:
            raise Error(f"an argument is not valid text: {error}") from error
        for note in notes:
            logging.getLogger("vramsim").info("%s", note)
        result: Answer = json.loads(answer)
        return result

    def _one_piece(self, piece: object, number: str) -> str:
        if isinstance(piece, BaseException):
            # With its causes, since frameworks wrap the error; without the source lines.
            text = "".join(traceback.format_exception(piece, limit=0))
            return self._hold(f"<exception{number}>", text.encode(errors="replace"))
        if isinstance(piece, str) and not _may_be_path(piece):
            return self._hold(f"<message{number}>", piece.encode(errors="replace"))
        if isinstance(piece, Mapping):
            return self.trace(piece, f"<snapshot{number}>")
        return path_word(piece, "a path, a snapshot, an error message or an exception")

    def _hold(self, name: str, contents: bytes) -> str:
        self._inputs.append((name, contents))
        return name


def path_word(path: object, wanted: str = "a path") -> str:
    if not isinstance(path, str | bytes | os.PathLike):
        raise Error(f"wanted {wanted}, and got {type(path).__name__}")
    word = os.fsdecode(path)
    if not word or "\0" in word or len(word) > _LONGEST_PATH:
        raise Error(f"wanted {wanted}, and got {path!r:.60}")
    # On the command line, - is standard input.
    return os.path.join(os.curdir, word) if word == "-" else os.path.expanduser(word)


def _may_be_path(text: str) -> bool:
    """One line is left to the command, which tells a message from a missing file."""
    is_one_line = bool(text) and text.isprintable() and len(text) <= _LONGEST_PATH
    return is_one_line or os.path.exists(text)
