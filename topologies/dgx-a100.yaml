# Two DGX A100 servers: eight GPUs on NVLink in each, and a rail of 200 Gb/s InfiniBand for each GPU.
# A server has the wires of nvlink-a100, which says how they were fitted. Resize it with shape.xpus: it never blocks.
version: 1
profile: infiniband
shape:
  kind: rail
  xpus: 16
  xpus_per_host: 8   # assumed: as commonly quoted, with a NIC for each GPU
  radix: 40          # assumed: as commonly quoted for HDR switches
library: nccl
nccl: {gpu: a100}
xpu:
  tflops: 190     # assumed: 60% of an A100's dense FP16 peak
  memory: 80GiB   # assumed: the larger A100
  price: 10       # assumed
links:
  rate: 200Gbps      # assumed: HDR
scale_up:
  profile: nvlink
  planes: 6          # as in nvlink-a100
  links:
    rate: 400Gbps       # as in nvlink-a100: two links of 25 GB/s to each chip
    efficiency: 0.984   # fitted
  switch:
    reduce_slots: 0     # NVIDIA/nccl reduces in NVSwitches only from Hopper on
