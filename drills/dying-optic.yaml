# An optic ages: its bit error rate before FEC climbs from a healthy 1e-6 to 2e-4. FEC still corrects every
# error, so no frame is lost and no step is slower. Only the FEC counters show it.
# The cure: --set 'faults=[]'
version: 1
topology: rocev2
set:
  links.ber: 1e-6
  faults:
    - {at: 20us, degrade: nic5-leaf1, set: {ber: 2e-4}}
job: {collective: allreduce, size: 64KiB, iters: 4}
expect:
  ok: true
  counters: {lost: {max: 0}, retransmitted: {max: 0}}
  diagnosis: {cause: dying-optic, where: nic5-leaf1}
