"""The two newest threads of an open Mesa device spin, at the cost of the compiler's."""

import os
import time
from contextlib import suppress
from pathlib import Path

from stridewise.runtime_bench.devices import drivers


class Polite(drivers.OpenDevice):
    def __init__(self, device):
        super().__init__(device)
        time.sleep(0.01)
        for thread in sorted(map(int, os.listdir("/proc/self/task")))[-2:]:
            with suppress(OSError):
                if " R " in Path(f"/proc/self/task/{thread}/stat").read_text():
                    os.setpriority(os.PRIO_PROCESS, thread, 19)
