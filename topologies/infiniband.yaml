# InfiniBand in small: 8 xPUs under two leaves and four spines that reduce.
version: 1
profile: infiniband
shape: {kind: leaf-spine, xpus: 8, xpus_per_leaf: 4, spines: 4}
