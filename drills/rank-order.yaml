# The ranks alternate between two racks, so every hop of a ring takes the one cable between those.
# The cure: --set 'shape.cables.1.endpoints=[nic1,left]' --set 'shape.cables.2.endpoints=[nic2,right]'
version: 1
topology:
  profile: rocev2
  shape:
    kind: custom
    xpus: 4
    switches: [left, right]
    cables:
      - {endpoints: [nic0, left]}
      - {endpoints: [nic1, right]}
      - {endpoints: [nic2, left]}
      - {endpoints: [nic3, right]}
      - {endpoints: [left, right]}
  links: {rate: 100Gbps}
job: {collective: allreduce, algo: ring, size: 512KiB, iters: 1}
expect:
  time: {min: 120us}
  diagnosis: {cause: rank-order, where: left-right}
