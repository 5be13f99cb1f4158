# A server loses one scale-out NIC, and its rank lives on.
# Once the manager has heard, xpu3 reaches the other server through a neighbour's NIC, over NVLink.
version: 1
topology: dgx-h100
set: {shape.xpus: 8, shape.xpus_per_host: 4}
job: {collective: alltoall, size: 64KiB, iters: 8}
faults:
  - {step: 2, after: 1us, kill: nic3}
expect:
  ok: true
  recovery: {max: 100us}
  counters: {relayed_bytes: {min: 250000}, network_failovers: {min: 1}}
  diagnosis: {cause: dead-device, where: nic3}
