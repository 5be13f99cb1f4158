"""Congestion controllers. Each is written as a user's would be, against `controller`."""
