version: 1
shape: {kind: single-tier, xpus: 8}
host: {latency: 200ns, proxy: false}
links: {rate: 400Gbps, optics: lpo, length: 20m, fec: rs544, ber: 0, retry: true}
switch: {latency: 250ns, buffer: 1MiB, reduce_slots: 256}
manager: {damping: 1ms}
transport: {mtu: 4096, header: 64}
profile: upn512
