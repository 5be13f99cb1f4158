"""A switch's reduction engine: in-network computing, in the manner of SHARP and NVLS.

`engine` explains its slots and generations. It has a `partition` for each job, which serves `reductions` that
members push (as in SHARP), `pulls` that it fetches itself (as in NVLS), and `multicast`.
`fabriclab.model.offload` has the messages that it exchanges with the nodes.
"""
