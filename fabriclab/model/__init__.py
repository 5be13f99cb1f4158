"""The description of a fabric, and of what crosses it, which devices and the orchestrator share.

`wiring` says which devices there are and how they are cabled, `routes` and `path_map` how frames get across,
and `settings` what each device is told. `device` is the boundary between a device and the process around it.
"""
