# 8 A100s on six NVSwitch chips that do not reduce, at 300 GB/s a GPU.
# "Fitted" is by fabriclab calibrate, to the allreduce log among the test data of microsoft/superbenchmark.
version: 1
profile: nvlink
shape: {kind: single-tier, xpus: 8, planes: 6}
host: {call_cost: 34.6us, step_cost: 5.16us, small_rate: 64GB/s}   # fitted
links:
  rate: 400Gbps       # two links of 25 GB/s to each chip
  efficiency: 0.984   # fitted
switch:
  reduce_slots: 0
