"""The Python API. Each function does the work of one command, and the command only prints its result."""
