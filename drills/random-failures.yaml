# Cables of the second plane fail at random, and are repaired at random.
# The seed decides when. The first plane always leaves a path, so the job must succeed whatever it is.
version: 1
topology: upn512
set: {shape.planes: 2}
job: {collective: allreduce, size: 128KiB, iters: 20}
faults:
  - {fail: nic*-sw1, mtbf: 100us, mttr: 15us}
expect:
  ok: true
  invariants: true
