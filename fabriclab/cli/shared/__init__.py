"""Flags and habits that several commands have in common."""
