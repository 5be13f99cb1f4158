"""The orchestrator's hold on a run: the clock, its own queue of actions, devices and ranks."""
