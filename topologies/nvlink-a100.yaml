# 8 A100s on six NVSwitch chips that do not reduce, at 300 GB/s a GPU.
version: 1
profile: nvlink
shape: {kind: single-tier, xpus: 8, planes: 6}
links:
  rate: 400Gbps   # two links of 25 GB/s to each chip
switch:
  reduce_slots: 0
