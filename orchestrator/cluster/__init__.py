"""A cluster that stays up: it keeps its workers and live faults, and runs one job after another.

`cluster` is its main thread, which alone touches the workers. `control_server` has a second one.
"""
