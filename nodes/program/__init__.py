"""What a program sees, and the event loop that runs it on virtual time."""
