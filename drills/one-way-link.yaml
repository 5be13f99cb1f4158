# A cable fails in one direction, and the NIC that sends on it still sees light.
# The NIC leaves that port when its frames go missing; the manager, told by the far end, confirms it.
version: 1
topology: upn512
set: {shape.planes: 2}
job: {collective: allreduce, algo: ring, size: 256KiB, iters: 6}
faults:
  - {step: 1, down: nic3->sw0}
expect:
  ok: true
  slowdown: {max: 2}
  counters: {port_failovers: {min: 1}}
