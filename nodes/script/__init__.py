"""Runs a PyTorch script as a rank: a process of its own, whose calls its xPU makes on the virtual clock."""
