# Two NICs were plugged into each other's leaves. The manager finds both cables at bring-up and routes as they
# are, so the job is right, but its ring now crosses the one uplink three times in place of once.
# The cure: --set 'faults=[]'
version: 1
topology:
  profile: upn512
  shape: {kind: leaf-spine, xpus: 8, xpus_per_leaf: 4, spines: 1}
  faults:
    - {miswire: [nic1-leaf0, nic5-leaf1]}
job: {collective: allreduce, algo: ring, size: 2MiB}
expect:
  ok: true
  time: {min: 180us}
  diagnosis: {cause: miswired, where: [nic1-leaf0, nic5-leaf1]}
