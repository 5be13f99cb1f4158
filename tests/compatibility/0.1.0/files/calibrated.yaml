# plain, calibrated on allreduce.log: allreduce on 4 ranks.
# Its mean error there is 1.8%. That is a fit, and no prediction.
# Fitted: host.call_cost, host.step_cost, links.efficiency, host.small_rate.
version: 1
shape: {kind: single-tier, xpus: 8}
host: {latency: 200ns, call_cost: 24.1us, step_cost: 4.85us, small_rate: 96.3GB/s}
links: {rate: 400Gbps, delay: 100ns, efficiency: 0.853}
switch: {latency: 250ns, buffer: 1MiB, reduce_slots: 0}
manager: {damping: 1ms}
transport: {mtu: 4096, header: 64, burst: 1}
profile: plain
