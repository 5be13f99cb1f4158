# Scale-Up Ethernet at its limit: 1,024 xPUs, one hop apart.
version: 1
profile: sue
shape: {kind: single-tier, xpus: 1024}
