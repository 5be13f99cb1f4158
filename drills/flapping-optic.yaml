# One of two cables goes down every 12 us, for ever. No outage is long enough to reroute for, so steps keep paying.
# With damping, the manager takes the link out of use after the third.
# The cure: --set manager.damping=1ms
version: 1
topology: upn512
set: {shape.planes: 2, manager.damping: 0}
job: {collective: allreduce, size: 128KiB, iters: 40}
faults:
  - {at: 5us, flap: nic3-sw0, duration: 8us, every: 12us}
expect:
  ok: true
  p50: {min: 8us}
  diagnosis: {cause: flapping-link, where: nic3-sw0}
