"""Lays a file over its profile, and checks the whole."""
