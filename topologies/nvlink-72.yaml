# A rack of 72 GPUs on NVLink 5, each with a link to every one of 18 switch chips.
version: 1
profile: nvlink
shape: {kind: single-tier, xpus: 72, planes: 18}   # the number of chips is assumed
links:
  rate: 400Gbps   # stas00/ml-engineering: 18 links of 50 GB/s
  length: 2m      # assumed
