"""What firmware versions do to a fabric, and the plans and signed images by which they are changed.

`compatibility` is the matrix, and `fleet` adds the settings that each release brings. `rollout_plan` tries a
rollout out on those before anything is touched. `fabriclab.orchestrator.faults.rollout` carries it out.
"""
