"""Every error that stridewise raises on purpose."""


class StridewiseError(Exception):
    """The base of all our errors. Its message is meant for the user as it stands."""


class InvalidValueError(StridewiseError, ValueError):
    """An argument, a tensor or a line of input that cannot be right."""


class UnsupportedError(StridewiseError):
    """A valid request that this target or this release cannot serve."""


class CompileError(StridewiseError):
    """Export, a pass or iree-compile failed."""


class PassError(CompileError):
    """A pass that is not one of stridewise's failed."""


class DeviceError(StridewiseError):
    """A device is missing, does not match the binary, or failed during a call."""


class SimulationError(StridewiseError):
    """A simulated kernel did what a GPU may get wrong, or what the simulator does not know."""


class OutOfRangeError(StridewiseError, IndexError, RuntimeError):
    """A call was given an index that its tensor does not have. torch raises either base."""


class ZeroDivisorError(StridewiseError, ZeroDivisionError, RuntimeError):
    """A call divided an integer by zero."""


class TooLargeError(StridewiseError, ValueError):
    """The tensors do not fit in memory."""


class FileFormatError(StridewiseError, ValueError):
    """A profile or a bundle is damaged, or is of a format that this release does not read."""


class FallbackWarning(UserWarning):
    """Under torch.compile, an op could not be compiled and runs in torch."""


class CopyWarning(UserWarning):
    """A large argument cannot be read where it lies, and is copied in each call."""
