"""What an xPU does for its program: one-sided access, messages, and work for the switches' engines."""
