"""Pages and traces that show a run, a benchmark or a comparison."""
