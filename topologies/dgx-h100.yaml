# Two DGX H100 servers: eight GPUs on NVLink in each, and a rail of 400 Gb/s InfiniBand for each GPU.
# "SuperPOD" is NVIDIA's DGX SuperPOD reference architecture. Resize it with shape.xpus: it never blocks.
version: 1
profile: infiniband
shape:
  kind: rail
  xpus: 16
  xpus_per_host: 8   # SuperPOD
  radix: 64          # SuperPOD: 32 servers to a leaf on each rail, and as many uplinks
library: nccl
nccl: {gpu: h100}
xpu:
  tflops: 500     # assumed: half of an H100's dense BF16 peak
  memory: 80GiB   # assumed: an H100
  price: 20       # assumed
links:
  rate: 400Gbps      # SuperPOD: ConnectX-7
scale_up:
  profile: nvlink
