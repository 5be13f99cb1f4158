"""The xPU's part in the switches' reductions and pulls, and the hosts' fallback for them."""
