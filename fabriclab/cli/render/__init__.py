"""Turns results into the text that commands print."""
