# Ultra Ethernet: spraying, placement in any order, trimming and NSCC. For RCCC, set transport.congestion.
# "htsim" is the consortium's simulator, ultraethernet/uet-htsim.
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
switch:
  latency: 500ns         # assumed
  buffer: 304KiB         # htsim: one bandwidth-delay product, here of four hops
  trim: true             # htsim
  reduce_slots: 0        # assumed
transport:
  mtu: 4096              # htsim
  header: 64             # htsim
  recovery: selective    # htsim
  congestion: nscc       # htsim
  paths: spray           # htsim
