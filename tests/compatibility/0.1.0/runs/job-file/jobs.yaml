version: 1
isolation: true
jobs:
- name: noise
  workload: permutation
  size: 4096
  iters: 0
  spares: 0
  xpus: [0, 1, 4]
  background: true
  reserve: {}
- name: count
  program: job1/code/counter.py
  spares: 0
  params: {draws: 2}
  xpus: [2, 5]
  background: false
  reserve: {bandwidth: 50000000000bps}
- name: serve
  workload: inference
  size: 8192
  dtype: bf16
  algo: direct
  iters: 2
  spares: 0
  xpus: [3, 7]
  background: false
  reserve: {priority: 7}
