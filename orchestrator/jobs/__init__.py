"""Several jobs on one fabric: the job file, and what its jobs reserve."""
