"""Functions that a worker process can import, to fail in it."""

import os
import signal
import time


def crash(*_):
    os.kill(os.getpid(), signal.SIGSEGV)


class CrashesOnArrival:
    """Ends the process that unpickles it."""

    def __reduce__(self):
        return crash, (None,)


def hang(*_):
    time.sleep(600)


def wrong_kernel():
    """An example that computes one thing where it is traced, and another in float64."""
    import torch

    from stridewise.passes.frontend.examples import function_example

    return function_example(lambda x: x * x.element_size(), (torch.randn(4),))
