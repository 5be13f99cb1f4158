"""The NIC, which stands between its xPU's host link and the transport."""
