version: 1
profile: uec
shape: {kind: fat-tree, xpus: 16}
links: {rate: 800Gbps, optics: cpo, retry: true}
transport: {congestion: rccc}
