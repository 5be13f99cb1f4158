# The only cable of one xPU is down for 5 us, and takes 3 us more to retrain.
# That is too short for the manager to act on. The transport resends what was lost, and one step is slow.
version: 1
topology: upn512
set: {links.retrain: 3us, links.retry: false}
job: {collective: allreduce, size: 128KiB, iters: 20}
faults:
  - {step: 3, after: 1.5us, flap: nic3-sw0, duration: 5us}
expect:
  ok: true
  p50: {max: 6us}
  p99: {min: 8us, max: 40us}
  counters: {retransmitted: {min: 1}, host_fallbacks: {max: 0}}
