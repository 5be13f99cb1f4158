"""Injects a topology's faults into a run, and keeps the true state of links."""
