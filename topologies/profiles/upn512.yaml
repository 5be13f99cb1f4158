# Alibaba's UPN512: one tier of Ethernet switches that reduce, over linear optics.
# "White paper" stands for public accounts of Alibaba's UPN512 white paper, which give few figures.
version: 1
shape: {kind: single-tier, xpus: 8}
host:
  latency: 200ns         # assumed: from an xPU's memory to its NIC's port
  proxy: false           # assumed: an xPU writes to the memory of the others itself
links:
  rate: 400Gbps          # assumed: one port
  optics: lpo            # white paper: LPO or NPO
  length: 20m            # assumed
  fec: rs544             # assumed: Ethernet's usual code
  ber: 0                 # assumed: FEC leaves none of its errors. Naming links.optics draws them again
  retry: true            # assumed: as in other Ethernet for scale-up
switch:
  latency: 250ns         # assumed: the switch in Scale-Up Ethernet's latency budget
  buffer: 1MiB           # assumed
  reduce_slots: 256      # white paper: switches reduce. The number is assumed
transport:
  mtu: 4096              # assumed: Scale-Up Ethernet's largest payload
  header: 64             # assumed: between Scale-Up Ethernet's 42 bytes compressed and 78 with IP
