# UPN512 at full size: 512 xPUs on one tier. It also takes shape.xpus=1024.
version: 1
profile: upn512
shape: {kind: single-tier, xpus: 512}
