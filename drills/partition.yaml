# A leaf is cut off from both spines for good.
# No path is left, so after transport.give_up every rank gets an error that names the other side.
version: 1
topology: upn512
set: {shape.kind: leaf-spine, shape.xpus_per_leaf: 4, shape.spines: 2}
job: {collective: allreduce, size: 128KiB, iters: 20}
faults:
  - {step: 3, partition: [leaf1, xpu4..7]}
expect:
  error: PeerUnreachable
  time: {min: 10ms, max: 11ms}
