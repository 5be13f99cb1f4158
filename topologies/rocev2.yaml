# RoCEv2 in small: 8 xPUs under two leaves and four spines.
version: 1
profile: rocev2
shape: {kind: leaf-spine, xpus: 8, xpus_per_leaf: 4, spines: 4}
