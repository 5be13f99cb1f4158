"""What a run gives: its result, what an operator could observe, captures and metrics."""
