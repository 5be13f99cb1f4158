# Job 1 of a standing cluster. Its digest was 4080740ebdb1e35b.
version: 1
topology:
  version: 1
  shape: {kind: single-tier, xpus: 2}
  host: {latency: 200ns}
  links: {rate: 400Gbps, delay: 100ns}
  switch: {latency: 250ns, buffer: 1MiB, reduce_slots: 256}
  manager: {damping: 1ms}
  transport: {mtu: 4096, header: 64}
  profile: plain
seed: 0
job: {collective: allgather, size: 4096, dtype: fp32, op: sum, algo: switch, iters: 1, root: 0, ranks: 2, spares: 0}
faults:
- {flap: nic1-sw0, at: 1us, duration: 1us}
expect: {ok: true}
