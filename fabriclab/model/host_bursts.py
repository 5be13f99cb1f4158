"""The sizes in which data crosses the link between an xPU and one of its NICs."""

# Each item that crosses has this many bytes besides its payload.
DESCRIPTOR_BYTES = 32
BURST_BYTES = 64 * 2**10
