version: 1
shape: {xpus: 8, kind: leaf-spine, xpus_per_leaf: 4, spines: 1}
host: {latency: 500ns}
links: {rate: 400Gbps, optics: fro, length: 30m, fec: rs544, ber: 0, flow_control: pfc}
switch: {latency: 500ns, buffer: 4MiB, reduce_slots: 0}
manager: {damping: 1ms}
transport: {mtu: 4096, header: 82, recovery: go-back-n, congestion: dcqcn, paths: ecmp}
profile: rocev2
