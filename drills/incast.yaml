# Seven senders fill the queue in front of one NIC. It overflows, and go-back-N sends whole windows again.
# The cure: --set transport.window=48KiB
version: 1
topology: rocev2
set: {links.flow_control: none, transport.congestion: none, switch.ecn: false, switch.buffer: 512KiB}
job: {workload: incast, size: 512KiB}
expect:
  counters: {congestion_drops: {min: 100}}
  diagnosis: {cause: incast, where: nic0}
