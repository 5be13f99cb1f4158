# HPN in small, with NVLink as a network of its own: four servers of eight GPUs, with dual ToRs and two planes.
# Resize it with shape.xpus: it never blocks. The published pod, which does, is hpn-pod.
version: 1
profile: hpn
shape:
  kind: rail
  xpus: 32
  radix: 128        # assumed: 51.2 Tb/s, as ports of 400 Gb/s
library: nccl
nccl: {gpu: h100}   # assumed
xpu:
  tflops: 500     # assumed: half of an H100's dense BF16 peak
  memory: 80GiB   # assumed: an H100
  price: 20       # assumed
scale_up:
  profile: nvlink   # assumed: NVLink 4
