# An xPU is killed, and the survivors take in a spare.
# The program catches PeerUnreachable and calls shrink(replace=True), which starts it on xpu7 as rank 5.
version: 1
topology: upn512
job: {program: programs/elastic.py, ranks: 7, spares: 1}
faults:
  - {step: 2, kill: xpu5}
expect:
  ok: true
  recovery: {max: 80us}
