# The pod of hpn-pod as a usual Clos: one plane, in which a hash chooses each path.
# It has the same servers, NIC ports, ToRs and uplinks, and so the same oversubscription.
version: 1
profile: hpn
shape: {kind: rail, xpus: 15360, hosts_per_segment: 128, planes: 1, spines: 60}   # assumed: spines of 240 ports
library: nccl
nccl: {gpu: h100}   # assumed
xpu:
  tflops: 500     # assumed: half of an H100's dense BF16 peak
  memory: 80GiB   # assumed: an H100
  price: 20       # assumed
transport:
  paths: ecmp
scale_up:
  profile: nvlink   # assumed: NVLink 4
