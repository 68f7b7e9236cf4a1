"""What the cost model charges, in cycles. A cycle here is the time of two vector FMAs."""

from dataclasses import dataclass

from stridewise.core.targets import CpuTarget


@dataclass(frozen=True)
class Rates:
    """The cost model's coefficients for one kind of processor.

    The defaults were timed on AVX2. `benchmarks/cpu_schedules.py` fits them to a machine.
    """

    # For a load in a register tile, to enter and leave a tile, and for each of its accumulators.
    load: float = 0.5
    tile: float = 14
    sum: float = 1.2
    # For a byte from beyond L2, and from L2.
    far_byte: float = 0.09
    near_byte: float = 0.006
    # How much more a byte from L2 costs when each step lands on another line, and what a far one
    # gains when a block is crossed in narrow strips.
    scattered: float = 2.5
    sliver_byte: float = 0.03
    # What it costs to start on a new stretch of memory, in far bytes.
    read_start_bytes: float = 96
    write_start_bytes: float = 400
    # For a packed byte: to read it in order, to pass it between cores, and to go to main memory,
    # where a model's weights are too.
    streamed_byte: float = 0.035
    shared_byte: float = 0.25
    memory_byte: float = 0.15
    # The share of a far read that the multiplies do not hide, when they do the reading.
    exposed: float = 0.6
    # For a vector: to copy it, for each stage of a transpose, and to store a part of it.
    copy: float = 1.5
    shuffle: float = 0.75
    masked_store: float = 8
    # For a vector of each kind of tensor in Winograd's form.
    windowed_transform: float = 2.3
    plain_transform: float = 1.7
    filter_transform: float = 1.8
    # The share of the multiplies' time that testing for the padding takes, for each axis, and that
    # awkward strides take in all.
    edge_tests: float = 0.1
    awkward_strides: float = 1
    # For a row of a copy, a block, and a launch on the thread pool.
    row: float = 5
    block: float = 150
    launch: float = 6000
    # The share of L2 that a block can count on, and the share of time lost by twice as much.
    usable_l2: float = 0.7
    overflow: float = 0.35
    # The share of a workgroup's time that the other threads wait for the last one.
    straggling: float = 0.05


# Zen 4 takes two of its own cycles for two FMAs of 512 bits, so its caches are nearer. Few of the
# timed schedules overflowed L2 by much, so `overflow` is kept above the fits' 0.024 and 0.04.
FITTED = {
    "znver4": Rates(
        load=0.74,
        tile=8.5,
        sum=1.3,
        far_byte=0.11,
        near_byte=0.00096,
        scattered=4.2,
        sliver_byte=0.023,
        read_start_bytes=17,
        write_start_bytes=180,
        streamed_byte=0.0043,
        shared_byte=0.52,
        exposed=0.56,
        copy=1.4,
        shuffle=0.17,
        masked_store=5.5,
        windowed_transform=2.4,
        edge_tests=0.025,
        awkward_strides=0.24,
        row=3.1,
        block=96,
        usable_l2=0.56,
        overflow=0.08,
        straggling=0.11,
    ),
    "znver5": Rates(
        load=0.77,
        tile=5.8,
        sum=1.6,
        far_byte=0.058,
        near_byte=0.0021,
        scattered=2.2,
        read_start_bytes=19,
        write_start_bytes=260,
        streamed_byte=0.01,
        shared_byte=0.43,
        exposed=0.53,
        copy=1.7,
        shuffle=0.43,
        masked_store=3.1,
        windowed_transform=4.9,
        plain_transform=4,
        filter_transform=1.9,
        edge_tests=0.013,
        awkward_strides=0.37,
        row=2.8,
        block=140,
        usable_l2=0.4,
        overflow=0.08,
        straggling=0.07,
    ),
}
_DEFAULT = Rates()


def rates_of(target: CpuTarget) -> Rates:
    """Return the rates that were fitted to the target's processor, or else the defaults."""
    return FITTED.get(target.cpu, _DEFAULT)
