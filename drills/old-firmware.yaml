# One of three spines has firmware that is quarantined, and a second is killed.
# The job goes on over the third.
version: 1
topology:
  profile: upn512
  shape: {kind: leaf-spine, xpus: 8, xpus_per_leaf: 4, spines: 3}
  devices:
    - {match: "*", firmware: "2.10"}
    - {match: spine0, firmware: "2.9"}
  compatibility:
    - {firmware: "<2.10", action: quarantine}
job: {collective: allreduce, size: 64KiB, iters: 12}
faults:
  - {step: 3, after: 2us, kill: spine1}
expect:
  ok: true
  recovery: {max: 100us}
