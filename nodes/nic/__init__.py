"""The NIC: between the host link and the transport."""
