version: 1
profile: own-fabric.yaml
shape: {kind: single-tier, xpus: 2}
links: {length: 30m, delay: 200ns}
