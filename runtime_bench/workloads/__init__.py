"""Readers of workloads: lists of problems to run, from commands, logs, tables and traces.

`reading.read_workload` is the entry point. Each format's reader turns a line into an `Outcome`, and
a `Collector` merges the outcomes into a `Workload`.
"""
