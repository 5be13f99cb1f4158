# For contrast with upn512: no switch, and each xPU's 400 Gb/s shared among four neighbours.
version: 1
profile: upn512
shape: {kind: torus, xpus: 8}
links: {rate: 100Gbps, optics: copper, length: 2m, ber: 0, flow_control: credits}
switch: {reduce_slots: 0}
