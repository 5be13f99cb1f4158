"""Reading files as people save them, and saying where a mistake is.

`text` decodes a file, `yaml_reader` turns YAML into a `Document` that knows the line of every value, and
`validation` checks that against a model. `flows` reads flow files, and `python_source` a user's code.
`words` splits another tool's file into words. `catalog` says which file a name stands for, and `writing`
writes files safely.
"""
