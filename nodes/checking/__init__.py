"""Seeded inputs for the built-in jobs, the results that are right for them, and the comparison of the two."""
