from collections.abc import Mapping, Sequence
from typing import Any, TypedDict, type_check_only

__version__: str

def check_allocator_conf(conf: str) -> str: ...
def maps_pages(conf: str) -> bool: ...
def change_allocator_settings(text: str) -> list[str]: ...
@type_check_only
class Launch(TypedDict):
    program: list[str]
    installs: bool
    conf: str | None
    recording: tuple[str, str | None, int | None] | None

def main(words: Sequence[str], itself: Sequence[str]) -> int | Launch: ...
def refuse(words: list[str], message: str) -> int: ...
def ask(
    name: str, inputs: Sequence[str | tuple[str, bytes]], options: Mapping[str, object]
) -> tuple[dict[str, Any], list[str]]: ...
