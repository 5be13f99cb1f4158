"""Starting a cluster that stays up, and all that a client asks of it."""
