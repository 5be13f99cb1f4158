# An HPN pod of 15 segments, without its spare hosts, and with NVLink as a network of its own.
# Run it whole with --fidelity flow, or a slice of it with shape.xpus.
version: 1
profile: hpn
shape: {kind: rail, xpus: 15360, hosts_per_segment: 128, spines: 60}   # Alibaba HPN, SIGCOMM 2024
library: nccl
nccl: {gpu: h100}   # assumed
xpu:
  tflops: 500     # assumed: half of an H100's dense BF16 peak
  memory: 80GiB   # assumed: an H100
  price: 20       # assumed
scale_up:
  profile: nvlink   # assumed: NVLink 4
