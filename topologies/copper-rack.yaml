# For contrast with upn512: the same switch over copper, which ends at the rack.
version: 1
profile: upn512
shape: {kind: single-tier, xpus: 8}
links: {optics: copper, length: 3m, ber: 0}
