"""The kinds of fault, and reading them from a file or a flag."""
