"""What a switch computes. `fabriclab.model.offload` describes its exchanges with the nodes."""
