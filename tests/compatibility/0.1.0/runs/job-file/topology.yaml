version: 1
shape:
  xpus: 8
  kind: leaf-spine
  xpus_per_leaf: 4
  spines: 1
  uplinks: {rate: 100Gbps}
host: {latency: 200ns}
links: {rate: 400Gbps, delay: 100ns}
switch: {latency: 250ns, buffer: 1MiB, reduce_slots: 256}
manager: {damping: 1ms}
transport: {mtu: 4096, header: 64}
profile: plain
