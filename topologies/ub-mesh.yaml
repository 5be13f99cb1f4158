# A UB-Mesh rack: 8 by 8 xPUs, and a hot spare.
version: 1
profile: ub-mesh
shape: {kind: mesh, xpus: 64, spares: 1}
