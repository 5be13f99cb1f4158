"""The algorithms of collectives.

Each host algorithm is a file of the kind that a user can write: its functions have the names and arguments
that docs/algorithms.md gives, and use only a group's public calls. An `x` is the function's own contiguous
copy, which it may overwrite and return.
"""
