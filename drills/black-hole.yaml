# A spine swallows every frame while all its ports stay up.
# No port reports it. The NICs stop spraying, and keep to the paths on which their frames arrive.
version: 1
topology: upn512
set: {shape.kind: leaf-spine, shape.xpus_per_leaf: 4, shape.spines: 2}
job: {collective: alltoall, size: 256KiB, iters: 16}
faults:
  - {step: 1, blackhole: spine1}
expect:
  ok: true
  counters: {path_failovers: {min: 1}}
  diagnosis: {cause: black-hole, where: spine1}
