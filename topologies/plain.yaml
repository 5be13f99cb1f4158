# 8 xPUs on one switch that reduces, over bare wires: for tests of the transport, and closed forms.
version: 1
profile: plain
shape: {kind: single-tier, xpus: 8}
