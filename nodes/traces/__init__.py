"""Runs the graphs of a trace.

schedule     starts each operation once it may, at every fidelity
account      counts what ran, and how long a rank computed and waited
with_data    one rank's operations in frames, each checked
as_flows     all ranks' operations at `--fidelity flow`
known_calls  replays a collective at `flow` where it would come out as it did before

Times are picoseconds. Where ranks share a graph at `flow`, a time is an array with an entry for each rank.
"""
