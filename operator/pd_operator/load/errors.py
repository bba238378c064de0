"""The one error of this package."""


class LoadError(Exception):
    """The run cannot go on. The message tells the user why, in one line."""
