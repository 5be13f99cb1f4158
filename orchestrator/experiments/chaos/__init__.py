"""Campaigns of random runs. Each run is a drill, so one that fails can be shrunk and written as a file."""
