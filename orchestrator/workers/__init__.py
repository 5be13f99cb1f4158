"""Worker processes, as the orchestrator sees them: forked on this machine, or kept by agents on others."""
