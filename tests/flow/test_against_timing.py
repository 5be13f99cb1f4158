"""Flows against frames, on the seeded cases of `benchmarks/flow_against_timing.py`."""
