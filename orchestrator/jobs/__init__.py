"""Makes a run's checked jobs from options or a job file, and admits what they reserve.

`build.py` is the way in. Each kind of job reads its own options, in `nodes/job_kinds/` and
`nodes/workloads/`. This package adds what takes a topology or the user's files.
"""
