# A window that suits one hall is kept for 10 km of fibre, so the senders mostly wait for acknowledgements.
# The cure: --set transport.window=512KiB
version: 1
topology:
  profile: rocev2
  links: {rate: 25Gbps}
  transport: {window: 32KiB}
  shape:
    kind: custom
    xpus: 2
    switches: [here, there]
    cables:
      - {endpoints: [nic0, here]}
      - {endpoints: [nic1, there]}
      - {endpoints: [here, there], delay: 50us}
job: {workload: permutation, size: 512KiB, iters: 1}
expect:
  time: {min: 1.5ms}
  diagnosis: {cause: small-window, where: nic0..1}
