# Two racks of four xPUs, with one 100 Gb/s cable from each to the spine.
version: 1
shape: {kind: leaf-spine, xpus: 8, xpus_per_leaf: 4, spines: 1, uplinks: {rate: 100Gbps}}
