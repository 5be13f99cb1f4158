"""The switch: forwarding, finite buffers and the reduction engine. Private."""
