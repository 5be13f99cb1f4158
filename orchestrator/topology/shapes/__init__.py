"""Builds the wiring of each kind of shape. `kinds` is the way in."""
