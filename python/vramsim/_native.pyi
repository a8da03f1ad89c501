from collections.abc import Sequence
from typing import TypedDict, type_check_only

__version__: str

def check_allocator_conf(conf: str) -> str: ...
@type_check_only
class Launch(TypedDict):
    program: list[str]
    installs: bool
    conf: str | None
    recording: tuple[str, str] | None

def main(words: Sequence[str], itself: Sequence[str]) -> int | Launch: ...
def refuse(message: str) -> int: ...
def ask(words: Sequence[str], inputs: Sequence[tuple[str, bytes]]) -> tuple[str, list[str]]: ...
