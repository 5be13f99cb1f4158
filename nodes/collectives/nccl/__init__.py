"""`library: nccl`: collectives as NVIDIA's library runs them.

A *node* is a set of GPUs that write into each other's memory themselves. A *path* is a way through every
node, which enters and leaves on rails of its own. A *channel* is a thread block that moves its share of a
call along one path. The channels that take the same way between the same GPUs move alike, so they are run
together as one *lane*, whose messages are theirs joined.

    choice     the names of the algorithms, and what a user may force
    tuning     the library's estimates, by which it chooses
    layout     the nodes of a group, and the rings and trees through them
    plan       the channels, lanes and slices of one call, and what each message costs
    lane       one rank's thread blocks on one lane
    ring, tree, nvls, pxn   the algorithms, which `phases/nccl/` describes for `--fidelity flow`

The library's estimates decide only what runs. The time comes from the wires and the few costs in `plan`.
"""
