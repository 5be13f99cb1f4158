shape: {kind: leaf-spine, xpus: 8, xpus_per_leaf: 4, spines: 2}
switch: {buffer: 256KiB, ecn: [32KiB, 128KiB], trim: true}
links: {flow_control: none}
transport: {congestion: nscc, paths: spray, recovery: selective}
qos:
  classes:
    - {name: bulk}
    - {name: urgent, match: nic0..1, priority: 1}
