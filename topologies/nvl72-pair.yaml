# Two racks of 72 GPUs on NVLink 5, joined by four rails of 400 Gb/s InfiniBand. A rack is the topology nvlink-72.
# "SuperPOD" is NVIDIA's DGX SuperPOD reference architecture. Add racks with shape.xpus: it never blocks.
version: 1
profile: infiniband
shape:
  kind: rail
  xpus: 144
  xpus_per_host: 4        # assumed: a compute tray, with a NIC for each GPU
  hosts_per_segment: 18   # assumed: each rack has its own leaves
  radix: 64               # assumed: the switches of dgx-h100
library: nccl
nccl: {gpu: b200}   # assumed
xpu:
  tflops: 1250    # assumed: half of a GB200 GPU's dense BF16 peak
  memory: 186GB   # assumed: a GPU of a GB200
  price: 30       # assumed
links:
  rate: 400Gbps           # SuperPOD
scale_up:
  profile: nvlink
  xpus: 72                # SuperPOD
  planes: 18              # assumed
  links:
    rate: 400Gbps         # stas00/ml-engineering: 18 links of 50 GB/s
    length: 2m            # assumed
