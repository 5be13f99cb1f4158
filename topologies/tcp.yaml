# TCP on best-effort Ethernet: 8 xPUs under two leaves and four spines.
version: 1
profile: tcp
shape: {kind: leaf-spine, xpus: 8, xpus_per_leaf: 4, spines: 4}
