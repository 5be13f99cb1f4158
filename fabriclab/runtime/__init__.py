"""Hosts devices in a process, and does all their I/O. Private.

`host` runs devices on an event queue, in any process. `worker` puts ZeroMQ sockets around a host,
by way of a `courier`. `launcher` forks workers on this machine, and `agent` keeps one on another.
`protocol` is what workers say to the orchestrator and to each other.
"""
