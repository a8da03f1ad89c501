"""What happens in each process of a launched program, once it has imported torch."""

import atexit
import contextlib
import json
import os
import sys
from typing import Any

from ._errors import Error
from ._install import install
from ._record import record

INSTALL_VARIABLE = "VRAMSIM_LAUNCH_INSTALL"
# Holds the path and the keyword arguments for `record`, as JSON.
RECORD_VARIABLE = "VRAMSIM_LAUNCH_RECORD"


def start() -> None:
    """Does what the launcher was asked."""
    if os.environ.get(INSTALL_VARIABLE):
        install()
    if recording := os.environ.get(RECORD_VARIABLE):
        path, options = json.loads(recording)
        _record_until_exit(path, options)


def _record_until_exit(path: str, options: dict[str, Any]) -> None:
    recording = contextlib.ExitStack()
    recording.enter_context(record(path, **options))

    def finish() -> None:
        try:
            recording.close()
        except Error as error:
            print(f"vramsim: error: {error}", file=sys.stderr)

    atexit.register(finish)
