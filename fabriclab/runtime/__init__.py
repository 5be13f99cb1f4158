"""Hosts devices in a process, and does all their I/O. Private.

`host` runs devices on an event queue, in any process. `worker` puts ZeroMQ sockets around a host,
and `launcher` forks workers. `protocol` is what they say to the orchestrator and to each other.
"""
