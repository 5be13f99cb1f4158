"""Sweeps over sizes: the jobs that they are made of, and the figures that come of them."""
