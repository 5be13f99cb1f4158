# The PCIe link between one GPU and its NIC has trained to a quarter of its width.
# Every cable runs at its rate and nothing is lost, yet the job waits: 512 KiB take 42 us at 100 Gb/s.
# The cure: --set overrides.0.set.rate=400Gbps
version: 1
topology: dgx-h100
set:
  shape.xpus: 4
  shape.xpus_per_host: 2
  overrides: [{match: xpu3-nic3, set: {rate: 100Gbps}}]
job: {collective: alltoall, algo: direct, size: 1MiB}
expect:
  ok: true
  time: {min: 42us}
  diagnosis: {cause: slow-link, where: xpu3-nic3}
