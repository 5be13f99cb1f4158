# HPN in small, with NVLink as a network of its own: four servers of eight GPUs, with dual ToRs and two planes.
# Resize it with shape.xpus: it never blocks. The published pod, which does, is hpn-pod.
version: 1
profile: hpn
shape:
  kind: rail
  xpus: 32
  radix: 128        # assumed: 51.2 Tb/s, as ports of 400 Gb/s
scale_up:
  profile: nvlink   # assumed: NVLink 4
