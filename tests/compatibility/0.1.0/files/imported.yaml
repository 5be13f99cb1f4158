# Imported from ring.txt (hpcc-topology).
# added: a router for each of 4 hosts that pass traffic on, and a cable to it with no delay and the rate of
#   the host's links together
# assumed: the buffers, hosts and transport of the profile plain, and switches that do not reduce
version: 1
profile: plain
links: {rate: 200Gbps, delay: 0ns}
switch: {latency: 0, reduce_slots: 0}
shape:
  kind: custom
  xpus: 4
  switches: [r0, r1, r2, r3]
  cables:
    - {endpoints: [nic0, r0]}
    - {endpoints: [nic1, r1]}
    - {endpoints: [nic2, r2]}
    - {endpoints: [nic3, r3]}
    - {endpoints: [r0, r1], rate: 100Gbps, delay: 1us}
    - {endpoints: [r1, r2], rate: 100Gbps, delay: 1us}
    - {endpoints: [r2, r3], rate: 100Gbps, delay: 1us}
    - {endpoints: [r3, r0], rate: 100Gbps, delay: 1us}
