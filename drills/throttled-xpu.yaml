# One xPU computes at 80% of its speed, and every other rank waits for it in each step.
# The cure: --set 'faults=[]'
version: 1
topology:
  profile: rocev2
  shape: {kind: single-tier, xpus: 4}
  faults:
    - {degrade: xpu2, set: {speed: 0.8}}
job: {workload: training, size: 16KiB, params: {compute: 200us}}
expect:
  p50: {min: 240us}
  diagnosis: {cause: slow-xpu, where: xpu2}
