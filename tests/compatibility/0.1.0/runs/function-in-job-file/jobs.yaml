version: 1
isolation: true
jobs:
- name: mine
  program: job0/program.pickle
  spares: 0
  params:
    weights: [2.0, 3.0]
  xpus: [0, 1]
  background: false
  reserve: {}
- name: other
  collective: allreduce
  size: 1024
  dtype: fp32
  op: sum
  algo: switch
  iters: 1
  root: 0
  spares: 0
  xpus: [2, 3]
  background: false
  reserve: {}
