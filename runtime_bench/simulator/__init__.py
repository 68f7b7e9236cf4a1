"""A PTX simulator that runs kernels on the host with numpy, detects hazards and counts events.

`launch` is the entry point. PTX text goes through `syntax`, `linker` and `decoder` to become a
`program`, which the `scheduler` runs on a `machine`. The `*_ops` modules define the instructions.
"""
