"""Functions that a worker process can import, to fail in it."""

import os
import signal


def crash(*_):
    os.kill(os.getpid(), signal.SIGSEGV)
