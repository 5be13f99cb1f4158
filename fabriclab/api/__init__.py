"""The Python API. Each function does the work of one command, and the command only prints its result.

A function's keywords are its command's long flags (`keywords`), and take either a Python value or the flag's
text (`inputs`). It returns a `CommandResult`, whose fields are the document that `--json` prints. It tells a
`Listener` what happens on the way: a command passes one that writes to the terminal, and Python passes none.
"""
