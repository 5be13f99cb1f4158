"""The kinds of fault, and reading one from a file or a flag.

Each kind is one class in one module of `kinds`, and nothing else names it. To add one, copy the module of the
nearest kind, such as `kinds/pause.py`, and see `fault.Fault` for all that a kind can say about itself. It
then works as `--fault`, in topologies, drills, Python and run folders, and as a live fault on a cluster.
Afterwards, run `fabriclab schema > topologies/topology.schema.json`.

`keys` has the keys that kinds share, `running_fabric` what a fault can do to a run, and `entries` finds the
kinds and reads a user's fault. `fabriclab.orchestrator.faults` makes faults act at their times.
"""
