# 8 H100s on four NVSwitch chips that reduce.
version: 1
profile: nvlink
shape: {kind: single-tier, xpus: 8, planes: 4}
