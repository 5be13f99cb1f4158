# An xPU is killed, and the job has no way to go on without it.
# The others hear of it from the manager within microseconds, and need not wait for transport.give_up.
version: 1
topology: upn512
job: {collective: allreduce, size: 128KiB, iters: 20}
faults:
  - {step: 3, kill: xpu5}
expect:
  error: PeerUnreachable
  time: {max: 60us}
