# Inference beside training, for examples/two_racks.yaml. Both jobs cross the spine.
# Take the reservation away, and requests queue behind the gradients.
version: 1
jobs:
  - name: train
    workload: training
    xpus: [xpu0..2, xpu4..6]
    size: 1MiB
    algo: direct
    background: true
  - name: serve
    workload: inference
    xpus: [xpu3, xpu7]
    algo: direct
    iters: 20
    params: {interval: 30us, target: 40us}
    reserve: {priority: 7}
