# A spine is killed while it holds the leaves' partial sums.
# The hosts add them up again leaf by leaf, so the result does not depend on who computed it.
version: 1
topology: upn512
set: {shape.kind: leaf-spine, shape.xpus_per_leaf: 4, shape.spines: 2}
job: {collective: allreduce, size: 128KiB, iters: 20}
faults:
  - {step: 3, after: 2us, kill: spine0}
expect:
  ok: true
  recovery: {max: 100us}
  counters: {host_fallbacks: {min: 1}}
