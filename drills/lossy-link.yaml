# A dirty connector loses 5% of one cable's frames, and damages 1%.
# Nothing is reported and nothing is wrong in the data, but every rank waits for the one with the bad cable.
version: 1
topology: upn512
set: {links.retry: false}   # or the link would hide it
job: {collective: allreduce, size: 128KiB, iters: 20}
faults:
  - {degrade: nic3-sw0, set: {loss: 5%, corrupt: 1%}}
expect:
  ok: true
  slowdown: {min: 1.2, max: 5}
  counters: {retransmitted: {min: 1}, crc_drops: {min: 1}}
