"""Collective algorithms that run on the hosts."""
