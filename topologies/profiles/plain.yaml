# No real fabric: switches that reduce, bare wires, and every other mechanism off.
# It lies under every other profile, and under a file that names none. Each figure is an assumption.
version: 1
shape: {kind: single-tier, xpus: 8}
host:
  latency: 200ns      # assumed: from an xPU's memory to its NIC's port
links:
  rate: 400Gbps       # assumed: one port
  delay: 100ns        # assumed: 20 m of fibre
switch:
  latency: 250ns      # assumed: the switch in Scale-Up Ethernet's latency budget
  buffer: 1MiB        # assumed
  reduce_slots: 256   # assumed
manager:
  damping: 1ms        # assumed, like its delays: a real manager takes far longer, and real jobs last longer
transport:
  mtu: 4096           # assumed: Scale-Up Ethernet's largest payload
  header: 64          # assumed: between Scale-Up Ethernet's 42 bytes compressed and 78 with IP
