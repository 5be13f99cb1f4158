# TCP over best-effort Ethernet: the baseline.
version: 1
shape: {kind: leaf-spine, xpus: 8, xpus_per_leaf: 4, spines: 4}
host:
  latency: 500ns         # assumed: over PCIe
links:
  rate: 100Gbps          # assumed
  optics: fro            # assumed
  length: 30m            # assumed
  fec: rs544             # assumed: the usual code at this rate
  ber: 0                 # assumed: FEC leaves none of its errors. Naming links.optics draws them again
switch:
  latency: 500ns         # assumed
  buffer: 512KiB         # assumed
  reduce_slots: 0        # assumed
transport:
  mtu: 1448              # assumed: a packet of 1,500 bytes, with timestamps
  header: 90             # assumed: the rest of its 1,538 bytes on the wire
  congestion: tcp        # assumed: with 10 us in the kernel, and timeouts of 1 ms where Linux has 200
