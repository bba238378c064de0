"""The one error of this package."""


class RunError(Exception):
    """The run cannot go on. The message tells the user why, in one line."""
