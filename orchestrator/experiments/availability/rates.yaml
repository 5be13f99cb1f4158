# How often each kind of part fails, and how long its repair takes. A file for --failures has the same keys.
#
# "Llama 3" is the table of 419 unplanned stops in 54 days on 16,384 GPUs, in Meta's "The Llama 3 Herd of Models".
# That is 2,424 years of GPUs and of NICs, and 303 years of servers.
# "HPN" is "Alibaba HPN", SIGCOMM 2024, at second hand.
# "The trace" is StepFun's InfiniteHBD-Trace: 584 faults on 400 servers in 348 days.
version: 1
xpu:
  mtbf: 9y                             # Llama 3: 268 stops for GPUs, their memory and silent corruption
  repair: {median: 0.85d, mean: 5.5d}  # the trace, over all its faults
server:
  mtbf: 6.6y                           # Llama 3: 46 stops for unplanned maintenance and a host's other parts
  repair: {median: 0.85d, mean: 5.5d}  # the trace
nic:
  mtbf: 350y                           # Llama 3: 7 stops
  repair: {median: 0.85d, mean: 5.5d}  # the trace
switch:
  mtbf: 160y                           # HPN: 0.051% of ToRs a month. Assumed for the other switches
  repair: {median: 0.85d, mean: 5.5d}  # assumed: as for a server
cable:
  mtbf: optics                         # each cable's own, from optics.yaml
  repair: {median: 2d, mean: 5d}       # the trace: its 40 faults of cables
flap:
  mtbf: never                          # HPN counts flaps for a fleet whose size it does not give
  repair: {median: 5s, mean: 15s}      # assumed
software:
  mtbf: 4.8y                           # Llama 3: 63 stops for bugs, dependencies and NCCL's watchdog. Assumed to
  repair: 0                            # grow with the job's servers, and to need only a restart
