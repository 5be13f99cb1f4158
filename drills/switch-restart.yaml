# A switch is killed, and comes back empty 40 us later.
# It is given routes and trees anew, and its plane returns to full use: the median step is a healthy one.
version: 1
topology: upn512
set: {shape.planes: 2}
job: {collective: allreduce, size: 128KiB, iters: 40}
faults:
  - {step: 3, after: 1us, kill: sw0, duration: 40us}
expect:
  ok: true
  p50: {max: 4.5us}
