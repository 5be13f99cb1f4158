# 512 GPUs in racks of 72, as in nvl72-pair: seven full racks, and eight GPUs of an eighth.
# Set it beside upn512-pod, which has the same trays, scale-up ports and NICs.
version: 1
profile: infiniband
shape:
  kind: rail
  xpus: 512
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
  rate: 400Gbps           # NVIDIA's DGX SuperPOD reference architecture
scale_up:
  profile: nvlink
  xpus: 72                # the same
  planes: 18              # assumed
  links:
    rate: 400Gbps         # stas00/ml-engineering: 18 links of 50 GB/s
    length: 2m            # assumed
