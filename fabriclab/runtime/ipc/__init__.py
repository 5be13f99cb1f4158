"""ZeroMQ between processes: sockets that lose nothing, CURVE keys, and how a worker joins."""
