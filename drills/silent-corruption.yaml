# A switch adds wrongly, once.
# The CRC is taken after the mistake, so the fabric cannot notice. Only a check of the result does.
version: 1
topology: upn512
job: {collective: allreduce, size: 128KiB, iters: 20}
faults:
  - {step: 3, miscompute: sw0}
expect:
  error: WrongResult
