# NVLink 4 and NVSwitch, as in a server of eight H100s. The wire format is not published.
# "Fitted" is by fabriclab calibrate, to the allreduce sweep in NVIDIA/dgxc-benchmarking.
version: 1
shape: {kind: single-tier, xpus: 8, planes: 4}   # four switch chips: stas00/ml-engineering
host:
  latency: 150ns         # assumed
  proxy: false           # assumed: an xPU writes to the memory of the others itself
  call_cost: 15.3us      # fitted
  offload_cost: 65us     # fitted
  small_rate: 129GB/s    # fitted
  step_cost: 1.9us       # NVIDIA/nccl, tuning.cc: its own estimate for a step over NVLink in LL128
links:
  rate: 900Gbps          # stas00/ml-engineering: 450 GB/s a GPU, here as one cable to each chip
  optics: copper         # assumed
  length: 50cm           # assumed
  fec: rs272             # assumed
  ber: 0                 # assumed: FEC leaves none of its errors. Naming links.optics draws them again
  flit: 154              # assumed, so that 370 of 450 GB/s remain, as a maintainer of NVIDIA/nccl-tests reports
  flit_overhead: 26      # assumed, with it
  retry: true            # assumed
  flow_control: credits  # assumed
switch:
  latency: 150ns         # assumed
  buffer: 1MiB           # assumed
  reduce_slots: 256      # NVIDIA's NCCL reduces in the switch. The number is assumed
  reduce_efficiency: 0.715   # fitted
transport:
  mtu: 4096              # assumed: a run of packets
  header: 32             # assumed
