"""Run folders: what is kept of a run, and running it again."""
