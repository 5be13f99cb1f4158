"""The xPU: memory, messages, and the requests that its program makes of them."""
