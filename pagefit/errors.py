"""The error that every layer raises when the server cannot start."""


class StartupError(Exception):
    """A bad checkpoint, setting or installation. The message is one line, fit to show as is."""


class RequestFault(Exception):
    """A running request cannot go on. The message is for its client, as it stands."""


class RanksLost(RequestFault):
    """A rank has died or fallen out of step, so none can go on."""
