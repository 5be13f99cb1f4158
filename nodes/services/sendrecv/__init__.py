"""Two-sided messages, eager and by rendezvous."""
