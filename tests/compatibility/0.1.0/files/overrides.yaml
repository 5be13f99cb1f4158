version: 1
profile: upn512                 # supplies every setting that the file leaves out
shape: {kind: single-tier, xpus: 8, planes: 2}
links: {rate: 400Gbps, delay: 100ns, loss: 0.001}
overrides:                      # in order, the last one wins
  - {match: nic5-sw0, set: {rate: 100Gbps}}
  - {match: sw1, set: {buffer: 256KiB}}
faults:
  - {at: 2us, flap: nic3-sw0, duration: 5us}
