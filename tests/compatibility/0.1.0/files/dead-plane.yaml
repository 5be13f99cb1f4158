# A reducing switch is killed in the middle of an allreduce.
# Nothing moves until the manager has heard and converged. The hosts then finish that allreduce, with the
# same bits, and later ones use the other plane's engine at half the bandwidth.
version: 1
topology: upn512
set: {shape.planes: 2}
job: {collective: allreduce, size: 128KiB, iters: 20}
faults:
  - {step: 3, after: 1us, kill: sw0}
expect:
  ok: true
  recovery: {max: 60us}
  slowdown: {max: 3}
  counters: {host_fallbacks: {min: 1}}
  diagnosis: {cause: dead-device, where: sw0}
