# Seven senders fill the queue in front of one NIC, which overflows, and what is dropped is sent again.
# The cure: --set transport.congestion=nscc
version: 1
topology: uec
set: {transport.congestion: none, switch.trim: false, switch.buffer: 512KiB}
job: {workload: incast, size: 1MiB}
expect:
  counters: {congestion_drops: {min: 100}}
  diagnosis: {cause: incast, where: nic0}
