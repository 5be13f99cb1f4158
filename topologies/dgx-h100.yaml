# Two DGX H100 servers: eight GPUs on NVLink in each, and a rail of 400 Gb/s InfiniBand for each GPU.
version: 1
profile: infiniband
shape: {kind: rail, xpus: 16, xpus_per_host: 8}
scale_up:
  profile: nvlink
