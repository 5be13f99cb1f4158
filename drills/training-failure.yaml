# One of a leaf's two uplinks fails to train, so it never comes up, and the other carries twice its share.
# No frame is lost and nothing is logged during the job.
# The cure: --set overrides.0.set.training=ok
version: 1
topology:
  profile: upn512
  shape: {kind: leaf-spine, xpus: 8, xpus_per_leaf: 4, spines: 2}
  overrides:
    - {match: leaf0-spine1, set: {training: fail}}
job: {collective: alltoall, size: 512KiB, iters: 2}
expect:
  time: {min: 40us}
  diagnosis: {cause: link-down, where: leaf0-spine1}
