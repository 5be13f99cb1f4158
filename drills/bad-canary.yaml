# Firmware 2.11 makes a switch slow. The canary misses the latency target and is rolled back.
# The other spines are never touched.
version: 1
topology:
  profile: upn512
  shape: {kind: leaf-spine, xpus: 4, xpus_per_leaf: 2, spines: 3}
  devices:
    - {match: "*", firmware: "2.10"}
  firmware:
    releases:
      - {firmware: "2.11", set: {latency: 3us}}
job: {collective: allreduce, size: 32KiB, iters: 60}
faults:
  - {at: 10us, upgrade: spine*, firmware: "2.11", reboot: 20us, canary: 1, slo: {p99: 6us}}
expect:
  ok: true
  rollout: {outcome: rolled back, firmware: {spine*: "2.10"}, untouched: spine1..2}
  counters: {lost: {max: 0}, retransmitted: {max: 0}}
