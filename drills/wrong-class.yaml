# The urgent class still names the NICs that inference used to run on, so requests queue behind gradients.
# The cure: --set 'qos.classes.1.match=[nic3,nic7]'
version: 1
topology:
  profile: upn512
  shape: {kind: leaf-spine, xpus: 10, xpus_per_leaf: 4, spines: 1, uplinks: {rate: 100Gbps}}
  qos:
    classes:
      - {name: bulk}
      - {name: urgent, match: nic8..9, priority: 7}
job: jobs/train-and-serve.yaml
expect:
  jobs: {serve: {p99: {min: 40us}}}
  diagnosis: {cause: qos-misclassified, where: [nic3, nic7]}
