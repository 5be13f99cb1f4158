# Cables of 300 m hold more than the PFC headroom behind them, so a lossless class drops frames.
# The cure: --set links.headroom=66KiB
version: 1
topology:
  profile: rocev2
  shape: {kind: single-tier, xpus: 3}
  links: {rate: 100Gbps, length: 300m, headroom: 8KiB}
  switch: {pause_above: 32KiB}
job: {workload: incast, size: 512KiB}
expect:
  counters: {congestion_drops: {min: 1}}
  diagnosis: {cause: short-headroom, where: [nic1-sw0, nic2-sw0]}
