version: 1
topology: upn512
set: {shape.planes: 2}
job: {collective: allreduce, size: 256KiB, iters: 10}
faults:
  - {step: 3, after: 1us, kill: sw0}
expect:
  ok: true
  p99: {max: 400us}
  slowdown: {max: 4}
  counters: {retransmitted: {min: 1}}
  diagnosis: {cause: dead-device, where: sw0}
