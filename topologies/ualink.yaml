# UALink in small: 8 accelerators on one switch.
version: 1
profile: ualink
shape: {kind: single-tier, xpus: 8}
