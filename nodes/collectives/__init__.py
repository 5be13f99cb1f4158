"""The collectives, and the algorithms that run them.

`kinds.py` declares the collectives, `choice.py` names the algorithms, and `automatic.py` picks one. `phases/`
describes what each of them sends, for that choice and for `--fidelity flow`. `nccl/` has the
algorithms of `library: nccl`, and its way of choosing. `msccl/` reads, checks and runs MSCCL's XML.

Each algorithm that runs on the xPUs is a file of the kind that a user can write: its functions have the names
and arguments that docs/algorithms.md gives, and use only a group's public calls. An `x` is the function's own
contiguous copy, which it may overwrite and return. At `--fidelity timing` it has no elements, so a built-in
algorithm makes its arrays from it, as `fabriclab.numerics.blank_array` explains.
"""
