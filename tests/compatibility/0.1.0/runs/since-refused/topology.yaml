version: 1
shape: {kind: single-tier, xpus: 2}
host: {latency: 200ns}
links: {rate: 400Gbps, delay: 100ns}
switch: {latency: 250ns, buffer: 1MiB, reduce_slots: 256}
manager: {damping: 1ms}
transport: {mtu: 4096, header: 64}
profile: plain
faults:
- degrade: nic1..15-sw0
  set: {loss: 1%}
- {flap: nic0-sw0, duration: 10ns, every: 100ns, until: 1us}
