"""A script at `--fidelity timing`, where a model's tensors are blank: they have shapes and no data.

A blank is an ordinary CPU tensor whose storage bears a mark, so autograd, DDP and FSDP treat it as any other.
What steers a script, such as counts, shapes and tokens, keeps its data.

    memory      makes and marks blanks, and says which tensors are small enough to keep data
    shapes      what an operator would return, from PyTorch's meta kernels
    stand_ins   what is made up where a result cannot be had
    operators   the dispatch mode, which runs each operator or skips it
    reading     what a script gets when it looks into a blank
    payloads    what a call carries on the fabric
    saving      keeps blanks out of the user's real checkpoints
    install     puts all that into a rank's process
    advice      suggests this fidelity to a script whose model is too large for `full`
"""
