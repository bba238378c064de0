"""The error that ends a run of `pdcluster bench` or `pdcluster drill`."""


class RunError(Exception):
    """The run cannot go on. The message tells the user why, in one line."""
