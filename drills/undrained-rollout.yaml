# The same rollout as firmware-rollout, but no spine is drained before it reboots.
# The job survives, by resending the frames that were lost.
version: 1
topology:
  profile: upn512
  shape: {kind: leaf-spine, xpus: 4, xpus_per_leaf: 2, spines: 3}
  devices:
    - {match: "*", firmware: "2.10"}
job: {collective: allreduce, size: 32KiB, iters: 30}
faults:
  - {at: 10us, upgrade: spine*, firmware: "2.11", batch: 1, reboot: 20us, drain: false}
expect:
  ok: true
  rollout: {outcome: done, firmware: {spine*: "2.11"}}
  counters: {lost: {min: 1}, retransmitted: {min: 1}}
