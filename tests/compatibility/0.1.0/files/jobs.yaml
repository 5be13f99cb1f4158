version: 1
isolation: true
jobs:
  - {name: noise, workload: permutation, size: 4KiB, xpus: [xpu0..1, xpu4], background: true}
  - {name: count, program: counter.py, params: {draws: 2}, xpus: 2, reserve: {bandwidth: 50Gbps}}
  - {name: serve, workload: inference, iters: 2, xpus: [3, 7], algo: direct, reserve: {priority: 7}}
