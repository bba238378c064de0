"""The error that ends a run of `pdcluster bench` or `pdcluster drill`."""


class RunError(Exception):
    """The run cannot go on. The message tells the user why, in one line."""


class BadRequestError(RunError):
    """The server answered 400, so it may still take the question in another form."""
