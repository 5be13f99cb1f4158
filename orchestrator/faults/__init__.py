"""Makes a topology's faults act on a run at their times, and keeps the true state of its links.

What each kind of fault does is in `fabriclab.orchestrator.topology.faults.kinds`. Nothing here knows a kind.
"""
