"""Faults: as written, and as they act on links over time."""
