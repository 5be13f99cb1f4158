# UALink over two racks: ToRs and spines that reduce, and a class that goes first. All of it is assumed.
version: 1
profile: ualink
shape:
  kind: leaf-spine
  xpus: 8
  xpus_per_leaf: 4
  spines: 2
  uplinks: {rate: 1600Gbps, optics: lpo, length: 20m}
switch: {reduce_slots: 2048}
qos:
  classes:
    - {name: bulk}
    - {name: urgent, match: nic0, priority: 1}
