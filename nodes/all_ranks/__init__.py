"""A job at `--fidelity flow`, where one coroutine stands for all its ranks."""
