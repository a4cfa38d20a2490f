"""The error that every layer raises when the server cannot start."""


class StartupError(Exception):
    """A bad checkpoint, setting or installation. The message is one line, fit to show as is."""
