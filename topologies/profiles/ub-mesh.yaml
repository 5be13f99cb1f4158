# Huawei's UB-Mesh: a full mesh in each dimension, with a router in every xPU.
# "Paper" is arXiv 2503.20377, as quoted by others.
version: 1
shape: {kind: mesh, xpus: 64, spares: 1}   # paper: a rack of 8 by 8, and one spare
host:
  latency: 100ns         # assumed
  proxy: false           # assumed: an xPU writes to the memory of the others itself
links:
  rate: 200Gbps          # assumed
  optics: copper         # assumed: inside a rack
  length: 1m             # assumed
  fec: rs272             # assumed
  ber: 0                 # assumed: FEC leaves none of its errors. Naming links.optics draws them again
  retry: true            # assumed
  flow_control: credits  # assumed
switch:
  latency: 102ns         # assumed, so that with the FEC and the cable a hop takes Huawei's target of 150 ns
  buffer: 1MiB           # assumed
  reduce_slots: 0        # assumed
transport:
  mtu: 4096              # assumed
  header: 32             # assumed
