# RoCEv2: RDMA over lossless Ethernet, with PFC, DCQCN, go-back-N and ECMP.
version: 1
shape: {kind: leaf-spine, xpus: 8, xpus_per_leaf: 4, spines: 4}
host:
  latency: 500ns         # assumed: over PCIe
links:
  rate: 400Gbps          # assumed
  optics: fro            # assumed
  length: 30m            # assumed
  fec: rs544             # assumed: the usual code at this rate
  ber: 0                 # assumed: FEC leaves none of its errors. Naming links.optics draws them again
  flow_control: pfc      # assumed: as it is usually run
switch:
  latency: 500ns         # assumed
  buffer: 4MiB           # assumed: deep enough that marks come before pauses
  reduce_slots: 0        # assumed
transport:
  mtu: 4096              # assumed: the largest path MTU
  header: 82             # assumed: 62 bytes of Ethernet, IP, UDP and InfiniBand headers, and 20 of preamble and gap
  recovery: go-back-n    # Linux's rxe driver
  congestion: dcqcn      # assumed: as it is usually run
  paths: ecmp            # rdma-core: the UDP source port follows from the connection
