# One of two cables goes down every 12 us, for ever.
# No single outage is long enough to reroute for, so the manager damps the link after the third. Try
# --set manager.damping=0 to see every step pay for it.
version: 1
topology: upn512
set: {shape.planes: 2}
job: {collective: allreduce, size: 128KiB, iters: 40}
faults:
  - {at: 5us, flap: nic3-sw0, duration: 8us, every: 12us}
expect:
  ok: true
  p50: {max: 6us}
  diagnosis: {cause: flapping-link, where: nic3-sw0}
