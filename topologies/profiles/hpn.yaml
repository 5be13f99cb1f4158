# Alibaba's HPN: rails, two ports on two ToRs for every NIC, two planes, and chosen paths.
# "Paper" is "Alibaba HPN", SIGCOMM 2024.
version: 1
shape:
  kind: rail
  xpus: 32
  xpus_per_host: 8       # paper
  tors: 2                # paper
  planes: 2              # paper
  uplinks:
    rate: 400Gbps        # paper
  scale_up:
    rate: 3600Gbps       # assumed: NVLink 4
    optics: copper       # assumed
    length: 50cm         # assumed
host:
  latency: 500ns         # assumed: over PCIe
links:
  rate: 200Gbps          # paper
  optics: fro            # assumed
  length: 30m            # assumed
  fec: rs544             # assumed: the usual code at this rate
  ber: 0                 # assumed: FEC leaves none of its errors. Naming links.optics draws them again
  flow_control: pfc      # assumed: as RoCE is usually run
switch:
  latency: 500ns         # assumed
  buffer: 4MiB           # assumed
  reduce_slots: 0        # assumed
transport:
  mtu: 4096              # assumed: as for RoCEv2
  header: 82             # assumed: as for RoCEv2
  recovery: selective    # assumed: one connection over both ports stands for the several that hosts keep
  paths: pinned          # paper: hosts choose disjoint paths
