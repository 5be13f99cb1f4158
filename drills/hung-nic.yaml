# A NIC's firmware hangs for longer than its peers wait, while its link stays up.
# The cure: --set transport.give_up=5ms
version: 1
topology: rocev2
set: {transport.give_up: 1ms}
job: {collective: allreduce, size: 16KiB, iters: 3, ranks: 4}
faults:
  - {step: 1, pause: nic3, duration: 2ms}
expect:
  error: PeerUnreachable
  diagnosis: {cause: hung-device, where: nic3}
