# Requests beside gradients, which share the cables between two leaves.
version: 1
jobs:
  - {name: train, workload: training, xpus: [xpu0..2, xpu4..6], size: 1MiB, algo: direct, background: true}
  - {name: serve, workload: inference, xpus: [xpu3, xpu7], algo: direct, iters: 3, params: {interval: 20us}}
