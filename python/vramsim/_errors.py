"""The exception that the whole package raises."""


class Error(Exception):
    """vramsim cannot do what was asked. The message says why."""

    # Tracebacks and pickles then use the public name.
    __module__ = "vramsim"
