"""Functions that a worker process can import, to fail in it."""

import os
import signal


def crash(*_):
    os.kill(os.getpid(), signal.SIGSEGV)


class CrashesOnArrival:
    """Ends the process that unpickles it."""

    def __reduce__(self):
        return crash, (None,)
