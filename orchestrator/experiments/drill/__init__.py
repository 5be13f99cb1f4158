"""Drills: a job, faults and what must come of them, in one file."""
