# A spine that holds reduction trees is drained, rebooted and put back while a job runs.
# Nothing is lost or resent, and no collective falls back to the hosts. dead-spine shows the same without a drain.
version: 1
topology: upn512
set: {shape.kind: leaf-spine, shape.xpus_per_leaf: 4, shape.spines: 2}
job: {collective: allreduce, size: 64KiB, iters: 20}
faults:
  - {at: 5us, drain: spine0, duration: 50us}
  - {at: 45us, restart: spine0}
expect:
  ok: true
  counters: {lost: {max: 0}, retransmitted: {max: 0}, host_fallbacks: {max: 0}}
  diagnosis: none
