"""What a switch computes. `fabriclab.core.offload` describes its exchanges with the nodes."""
