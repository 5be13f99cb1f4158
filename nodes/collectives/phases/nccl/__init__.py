"""The phases of `library: nccl`. Each module describes the one of its name in `nodes/collectives/nccl/`.

A call's groups are laid out alike, so the first one's ranks stand for those of all.
"""
