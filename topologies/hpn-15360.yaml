# An HPN pod of 15 segments, without its spare hosts. It runs whole only with --fidelity flow.
version: 1
profile: hpn
shape: {kind: rail, xpus: 15360, hosts_per_segment: 128, spines: 60}   # Alibaba HPN, SIGCOMM 2024
