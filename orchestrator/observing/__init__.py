"""What an operator could see of a run, and the files and metrics that show it."""
