# A whole server dies, and a spare one takes over its ranks, each on its own rail.
# The two single spares in host1 stay unused: the four ranks of host0 go to host2 together.
version: 1
topology: dgx-h100
set: {shape.xpus: 12, shape.xpus_per_host: 4}
job: {program: programs/elastic.py, spares: 2, spare_servers: 1}
faults:
  - {step: 2, kill: host0}
expect:
  ok: true
  same_results: true
  recovery: {max: 200us}
  diagnosis: {cause: dead-device, where: host0}
