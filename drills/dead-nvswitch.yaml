# One of a server's four NVSwitches is killed in the middle of an allreduce.
# The hosts finish that allreduce, and later ones use the other three. Nothing is relayed.
version: 1
topology: dgx-h100
set: {shape.xpus: 8, shape.xpus_per_host: 4}
job: {collective: allreduce, algo: switch, size: 256KiB, iters: 8, ranks: 4}
faults:
  - {step: 2, after: 1us, kill: upsw1}
expect:
  ok: true
  recovery: {max: 100us}
  counters: {host_fallbacks: {min: 1, max: 8}, relayed_bytes: {max: 0}}
  diagnosis: {cause: dead-device, where: upsw1}
