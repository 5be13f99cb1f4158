# 512 xPUs in one UPN512 domain, with the trays, the 18 scale-up ports and the scale-out network of nvl72-512.
version: 1
profile: infiniband
shape:
  kind: rail
  xpus: 512
  xpus_per_host: 4        # assumed: as in nvl72-512
  hosts_per_segment: 18   # assumed: as in nvl72-512
  radix: 64               # assumed: as in nvl72-512
xpu:
  tflops: 1250    # assumed: half of a GB200 GPU's dense BF16 peak
  memory: 186GB   # assumed: a GPU of a GB200
  price: 30       # assumed
links:
  rate: 400Gbps           # assumed: as in nvl72-512
scale_up:
  profile: upn512
  xpus: 512               # Alibaba's UPN512 white paper
  planes: 18              # assumed: 18 ports of 400 Gb/s, as in nvl72-512
