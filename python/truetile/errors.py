"""What truetile raises and warns of."""


class Error(Exception):
    """The base of every error that truetile raises."""


class InvalidArgument(Error, ValueError):
    """An argument is wrong. The message names it, its value and what is accepted."""


class Unsupported(Error, NotImplementedError):
    """The request is meaningful, but this version or this machine cannot serve it."""


class KernelWarning(RuntimeWarning):
    """A kernel was disabled, or compiled kernels cannot be cached."""
