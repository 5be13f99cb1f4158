# One xPU stands still for 200 us.
# Its NIC goes on answering, so nobody takes it for dead and nothing is resent. The whole job just waits.
version: 1
topology: upn512
job: {collective: allreduce, size: 128KiB, iters: 20}
faults:
  - {step: 3, pause: xpu5, duration: 200us}
expect:
  ok: true
  p99: {min: 195us, max: 210us}
  counters: {retransmitted: {max: 0}}
  diagnosis: {cause: straggler, where: xpu5}
