# InfiniBand NDR: credits, routes from a central subnet manager, and reduction trees as in SHARP.
# Its figures are as commonly quoted. They were not checked against the specification, so each is an assumption.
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
  flow_control: credits  # assumed
switch:
  latency: 130ns         # assumed
  buffer: 1MiB           # assumed
  reduce_slots: 256      # SHARP: Graham et al., ISC 2020. The number is assumed
transport:
  mtu: 4096              # assumed
  header: 26             # assumed: routing and transport headers, and two CRCs
  recovery: go-back-n    # assumed: as Linux's rxe does for the same transport
  paths: pinned          # assumed: fixed routes that the manager has balanced
