shape: {kind: single-tier, xpus: 4}
links: {optics: lpo, length: 30m, fec: rs544, ber: 1e-3, retry: true, flow_control: credits}
