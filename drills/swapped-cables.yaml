# Two NICs were plugged into each other's leaves.
# The manager finds both cables at bring-up, and the reduction trees follow the wiring as it is.
version: 1
topology: upn512
set: {shape.kind: leaf-spine, shape.xpus_per_leaf: 4, shape.spines: 2}
job: {collective: allreduce, algo: switch, size: 64KiB, iters: 3}
faults:
  - {miswire: [nic0-leaf0, nic4-leaf1]}
expect:
  ok: true
  counters: {switch_reductions: {min: 1}, host_fallbacks: {max: 0}, retransmitted: {max: 0}}
  diagnosis: {cause: miswired, where: [nic0-leaf0, nic4-leaf1]}
