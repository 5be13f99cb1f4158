# The settings of the Ultra Ethernet Consortium's simulator, htsim: 16 hosts under 4 leaves and 4 spines.
# docs/validation.md compares the two.
version: 1
shape: {kind: leaf-spine, xpus: 16, xpus_per_leaf: 4, spines: 4}
host: {rate: 100Tbps, latency: 1ns}   # htsim's hosts cost nothing
links: {rate: 100Gbps, delay: 1us, fec: none, retry: false, flow_control: none}
switch:
  latency: 0
  buffer: 120640                      # 29 frames: one bandwidth-delay product
  ecn: [24960, 99840]
  trim: true
  reduce_slots: 0
transport: {mtu: 4096, header: 64, recovery: selective, congestion: nscc, paths: spray}
