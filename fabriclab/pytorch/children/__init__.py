"""A rank puts this folder on the path of the processes that it starts, so it must hold nothing else."""
