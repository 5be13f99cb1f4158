version: 1
profile: upn512
shape: {kind: leaf-spine, xpus: 8, xpus_per_leaf: 4, spines: 3}
devices:
  - {match: "*", firmware: "2.10"}
  - {match: spine0, firmware: "1.4"}
  - {match: spine1, firmware: "2.9"}
  - {match: nic3, mtu: 1024, selective: false, rates: [200Gbps, 100Gbps]}
compatibility:
  - {firmware: "<2.10", action: degrade, without: [engine, retry], rate: 200Gbps}
  - {firmware: "1.*", action: quarantine}
overrides:
  - {match: leaf0-spine1, set: {training: fail}}
faults:
  - {miswire: [nic0-leaf0, nic4-leaf1]}
