"""Pages and traces that show a run, a benchmark or a comparison.

`subject` reads a run, and `run_page` and `trace` show it. `sweep_pages` shows the other two.
"""
