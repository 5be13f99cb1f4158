"""A script's own view of time: its clocks and sleeps, its timeouts, and its waits on stores and files."""
