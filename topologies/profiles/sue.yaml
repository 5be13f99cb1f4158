# Scale-Up Ethernet and ESUN: one lossless hop, with link retry and go-back-N.
# "SUE" stands for public accounts of OCP's Scale-Up Ethernet Framework 1.0 and its latency budget.
version: 1
shape: {kind: single-tier, xpus: 8}
host:
  latency: 67ns          # SUE: 100 ns an end for bridge, link and PHY, less the 33 ns of the FEC below
  proxy: false           # assumed: an xPU writes to the memory of the others itself
  load_latency: 67ns     # SUE: the same budget
links:
  rate: 800Gbps          # SUE: one instance
  optics: lpo            # assumed
  length: 10m            # SUE: one of the budget's cables
  fec: rs272             # assumed: the quicker code
  ber: 0                 # assumed: FEC leaves none of its errors. Naming links.optics draws them again
  retry: true            # SUE
  flow_control: credits  # SUE: lossless classes, by credits or PFC
switch:
  latency: 250ns         # SUE
  buffer: 1MiB           # assumed
  reduce_slots: 256      # Broadcom's Tomahawk Ultra has in-switch collectives. The number is assumed
transport:
  mtu: 4096              # SUE: commands are packed into 4,096 bytes
  header: 42             # SUE's compressed header and CRC, with Ethernet's check sequence, preamble and gap
  recovery: go-back-n    # SUE
