# The manager is dead for 1 ms, and meanwhile the switch that reduces reboots.
# Only the manager can set its engine up again, so the job stands still until the manager is back.
version: 1
topology: upn512
job: {collective: allreduce, algo: switch, size: 32KiB, iters: 6, ranks: 4}
faults:
  - {step: 1, kill: manager, duration: 1ms}
  - {step: 2, restart: sw0}
expect:
  ok: true
  time: {min: 1ms, max: 1.2ms}
