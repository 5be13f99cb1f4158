"""The xPU as a device, and the rank that it runs."""
