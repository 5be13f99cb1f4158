# A heavy sender in a strict-priority class keeps a port from everyone else until it has finished.
# The cure: --set qos.classes.1.priority=0
version: 1
topology:
  profile: plain
  shape: {kind: single-tier, xpus: 3}
  links: {rate: 10Gbps}
  qos:
    classes:
      - {name: bulk}
      - {name: urgent, match: nic1, priority: 1}
job: {flows: jobs/heavy-and-light.csv}
expect:
  counters: {timeouts: {min: 1}}
  diagnosis: {cause: starved-class, where: nic0-sw0}
