# Scale-Up Ethernet in small: 8 xPUs on one switch.
version: 1
profile: sue
shape: {kind: single-tier, xpus: 8}
