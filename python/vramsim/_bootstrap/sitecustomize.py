"""Python runs this at start-up in every process of `vramsim run` and `vramsim record`.

It waits for the program to import torch, so that the program can set its environment first. The
Python may be an old one, or one that has no vramsim installed, so nothing is assumed of either.
"""

import os
import sys

# Importing typing would slow every start.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

_HERE = os.path.dirname(os.path.abspath(__file__))
_FAILURE_STATUS = 2


class _TorchFinder:
    """Finds torch as the other finders would, with a loader that tells us when it has run."""

    def find_spec(
        self, name: str, path: "Any" = None, target: "ModuleType | None" = None
    ) -> "ModuleSpec | None":
        if name != "torch":
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
            if spec:
                # A folder that is only named torch has no loader.
                spec.loader = spec.loader and _TorchLoader(spec.loader)  # type: ignore[assignment]
                return spec
        return None


class _TorchLoader:
    def __init__(self, loader: "Any") -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> "Any":
        return getattr(self._loader, name)

    def exec_module(self, module: "Any") -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        # Not sooner: programs look for torch without importing it, and retry an import that fails.
        if _FINDER in sys.meta_path:
            sys.meta_path.remove(_FINDER)
            _start()


def _import_vramsim() -> None:
    """The launcher's own copy, which this Python may not have on its path."""
    from importlib.machinery import PathFinder
    from importlib.util import module_from_spec

    if sys.version_info < (3, 10):  # noqa: UP036
        raise ImportError("it needs Python 3.10 or later")
    spec = PathFinder.find_spec("vramsim", [os.path.dirname(os.path.dirname(_HERE))])
    if spec and spec.loader and "vramsim" not in sys.modules:
        sys.modules["vramsim"] = module = module_from_spec(spec)
        spec.loader.exec_module(module)


def _cancel_unused_note() -> None:
    """Tells the watcher of _unused.py that torch has been imported."""
    try:
        os.unlink(os.environ["VRAMSIM_LAUNCH_TOKEN"])
    except (KeyError, OSError):
        pass


def _start() -> None:
    _cancel_unused_note()
    try:
        _import_vramsim()
        from vramsim import _launched

        _launched.start()
    except Exception as error:
        # An exception could be caught, as one from an import often is, and the program would go on.
        try:
            is_ours = type(error).__module__ == "vramsim"
            cause = error if is_ours else f"cannot start in {sys.executable}: {error!r}"
            os.write(2, f"vramsim: error: {cause}\n".encode(errors="backslashreplace"))
            sys.stdout.flush()
        finally:
            os._exit(_FAILURE_STATUS)


def _run_the_hidden_sitecustomize() -> None:
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _HERE]
    ours = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ImportError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, ours)


_FINDER = _TorchFinder()
# A .pth file may have imported it.
if "torch" in sys.modules:
    _start()
else:
    sys.meta_path.insert(0, _FINDER)
_run_the_hidden_sitecustomize()
