"""What a job runs on each rank: a built-in program, or the user's."""
