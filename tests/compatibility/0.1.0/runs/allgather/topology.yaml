version: 1
shape: {xpus: 2, kind: single-tier}
host: {latency: 500ns}
links: {rate: 800Gbps, optics: cpo, length: 30m, fec: rs544, retry: true, delay: 200ns}
switch: {latency: 500ns, buffer: 304KiB, reduce_slots: 0, trim: true}
manager: {damping: 1ms}
transport: {mtu: 4096, header: 64, recovery: selective, congestion: rccc, paths: spray}
profile: uec
