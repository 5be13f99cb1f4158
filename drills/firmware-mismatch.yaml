# One NIC was left out of an upgrade. The matrix holds it to a quarter of the rate, and the job waits for it.
# The cure: --set 'devices.1.firmware="2.10"'
version: 1
topology:
  profile: upn512
  shape: {kind: single-tier, xpus: 8}
  devices:
    - {match: "*", firmware: "2.10"}
    - {match: nic5, firmware: "2.9"}
  compatibility:
    - {firmware: "<2.10", action: degrade, rate: 100Gbps}
job: {collective: allreduce, size: 256KiB, iters: 2}
expect:
  time: {min: 40us}
  diagnosis: {cause: firmware-mismatch, where: nic5}
