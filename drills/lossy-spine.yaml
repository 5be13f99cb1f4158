# A spine silently loses 3% of the frames that it sends, on all its ports. No port goes down.
# The cure: --fault drain=spine1,standing=true
version: 1
topology: rocev2
job: {collective: alltoall, size: 256KiB, iters: 3}
faults:
  - {degrade: spine1, set: {loss: 3%}}
expect:
  counters: {retransmitted: {min: 10}}
  diagnosis: {cause: degraded-switch, where: spine1}
