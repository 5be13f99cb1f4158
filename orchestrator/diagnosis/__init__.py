"""Says why a run went as it did, from an observation alone.

An observation has only what an operator could see: the plan, the devices' counters and the manager's news. It
has no fault in it. `rules` is the way in. The rules themselves are in `devices`, `switches`, `links`,
`host_links`, `ranks`, `tuning` and `traffic`, and each reads the observation through a `View`.
"""
