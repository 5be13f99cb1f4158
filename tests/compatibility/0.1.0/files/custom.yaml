shape:
  kind: custom
  xpus: 3
  switches: [tor_a, tor_b]
  cables:
    - {endpoints: [nic0, tor_a]}
    - {endpoints: [nic1, tor_a]}
    - {endpoints: [nic2, tor_b]}
    - {endpoints: [tor_a, tor_b], rate: 100Gbps, delay: 1us}
