"""The ways in which the emulator turns a kernel down."""


class EmulatorError(Exception):
    """The base of the others."""


class CompileError(EmulatorError):
    """The source did not pass the gate, or did not build."""


class LimitError(EmulatorError):
    """The launch asks for more than every Apple GPU gives."""


class KernelError(EmulatorError):
    """A running thread did something that Metal leaves undefined."""
