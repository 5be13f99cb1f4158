# New firmware is rolled over all three spines during a job, one at a time.
# Each is drained before it reboots, so no frame is lost or resent.
version: 1
topology:
  profile: upn512
  shape: {kind: leaf-spine, xpus: 4, xpus_per_leaf: 2, spines: 3}
  devices:
    - {match: "*", firmware: "2.10"}
job: {collective: allreduce, size: 32KiB, iters: 75}
faults:
  - {at: 10us, upgrade: spine*, firmware: "2.11", batch: 1, reboot: 20us}
expect:
  ok: true
  rollout: {outcome: done, firmware: {spine*: "2.11"}}
  counters: {lost: {max: 0}, retransmitted: {max: 0}}
