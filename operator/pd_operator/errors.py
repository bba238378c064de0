"""The error that ends `pdcluster operator` or `pdcluster up` before anything is served."""


class StartError(Exception):
    """The operator or a local fleet cannot start. The message names the cause and the way out."""
