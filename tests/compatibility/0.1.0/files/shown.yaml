# UPN512 in small: 8 xPUs on one switch that reduces.
version: 1
profile: upn512
shape:
  kind: single-tier
  xpus: 8

# The profile supplies whatever is left out ('fabriclab show upn512 --profile'). Things to try:
# links: {optics: fro, length: 100m, loss: 0.1%, retry: false}
# overrides:
#   - {match: nic5-sw0, set: {rate: 100Gbps}}
# faults:
#   - {at: 2us, flap: nic3-sw0, duration: 5us}
