"""Who sends how much to whom in each built-in algorithm, for all ranks at once and without running it.

`--fidelity flow` runs these descriptions, and the automatic choice estimates times from them. Each module
here describes the module of its name one folder up, with a function for each of that one's collectives.
`catalogue.py` refuses at import an algorithm that lacks one, and a test holds each to its coroutine.

`call.py` has what a description is given, and `phase.py` what it yields. Sizes are bytes, and are not rounded
to whole elements.
"""
