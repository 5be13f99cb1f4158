"""Runs devices in a process, and does all their I/O.

`logical_process` runs devices on one event queue, in any process. `process` has the workers that put ZeroMQ
sockets from `ipc` around one. `protocol` is what workers say to the orchestrator and to each other.
"""
