"""Lays a file over its profile, checks the whole, and builds the `Topology`. `load` is the way in."""
