"""The cost of calling a kernel that has almost nothing to do."""

import stridewise as sw
from stridewise.runtime_bench.measure.timing import Effort, time_in_rounds


def main() -> None:
    signature = sw.ConvSignature((1, 8, 4, 4), (8, 8, 3, 3), padding=1, layout="NHWC")
    kernel, args = sw.compile(signature), signature.sample_args()
    y = kernel(*args)
    calls = {
        "kernel(x, w)": lambda: kernel(*args),
        "kernel(x, w, out=y)": lambda: kernel(*args, out=y),
        "torch": signature.baseline(*args),
    }
    for way, timing in time_in_rounds(calls, Effort(rounds=100), pause=False).items():
        print(f"{way:20} {timing.median_us:5.1f} us")


if __name__ == "__main__":
    main()
