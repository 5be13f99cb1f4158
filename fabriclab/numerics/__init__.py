"""Data types and arithmetic: the order and width of additions, FP8, and how results are packed."""
