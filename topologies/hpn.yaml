# HPN in small: two segments of two hosts, with dual ToRs and two planes.
version: 1
profile: hpn
shape: {kind: rail, xpus: 32, hosts_per_segment: 2, spines: 2}
