# What the manual of 0.1.0 shows: flags, keys, Python names, and commands with the fields of their JSON.
flags:
  bench: [-b, --minbytes, -e, --maxbytes, -f, --stepfactor, -i, --stepbytes, -g, --ngpus, -n, --iters, -w,
    --warmup_iters, -d, --datatype, --dtype, -o, --op, -r, --root, -c, --check, --against, --algo, --out, --param,
    --set, --fault, --seed, --ranks, --time-limit, --workers, --stall-limit, -v, --verbose, --json]
  calibrate: [--set, --collective, --ranks, -b, --minbytes, -e, --maxbytes, --out, --json]
  cancel: [--cluster, --key, --address]
  chaos: [--runs, --shard, --cores, --program, --same-results, --collective, --algo, --spares, --out, --param, --set,
    --fault, --seed, --ranks, --time-limit, --workers, --stall-limit, -v, --verbose, --json]
  check: [--set, --fault, --json]
  compare: [--collective, --workload, --size, --dtype, --op, --algo, --root, --iters, --program, --flows, --job,
    --sweep, --seeds, --cores, --spares, --out, --param, --set, --fault, --seed, --ranks, --time-limit, --workers,
    --stall-limit, -v, --verbose, --json, --csv]
  compose: [--set, --fault, --workers, --out]
  diagnose: [--cluster, --key, --address, --json]
  down: [--cluster, --key, --address]
  drill: [--junit, --spares, --out, --capture, --param, --set, --fault, --seed, --ranks, --time-limit, --workers,
    --stall-limit, -v, --verbose, --json]
  export: [--out, --cluster, --key, --address]
  fault: [--wall, --clear, --cluster, --key, --address]
  import: [--out, --format, --topology, --start-unit, --ranks, --count, --load, --rate, --seed, --json]
  list: [--json]
  logs: [-f, --follow, --cluster, --key, --address, --json]
  replay: [--workers, --capture, --stall-limit, -v, --verbose, --json]
  report: [--out, --cluster, --key, --address]
  run: [--collective, --workload, --size, --dtype, --op, --algo, --root, --iters, --program, --flows, --job, --spares,
    --out, --capture, --param, --set, --fault, --seed, --ranks, --time-limit, --workers, --stall-limit, -v, --verbose,
    --json]
  schema: []
  show: [--profile]
  status: [--cluster, --key, --address, --watch, --json]
  submit: [--collective, --workload, --size, --dtype, --op, --algo, --root, --iters, --program, --flows, --job,
    --spares, --param, --set, --fault, --seed, --ranks, --time-limit, --out, -d, --detach, --cluster, --key,
    --address, --json]
  torchrun: [--nproc-per-node, --nproc_per_node, --nnodes, -m, --module, --max-restarts, --max_restarts,
    --compute-rate, --algo, --standalone, --spares, --out, --capture, --param, --set, --fault, --seed, --ranks,
    --time-limit, --workers, --stall-limit, -v, --verbose, --json]
  up: [--set, --fault, --workers, --cluster, -d, --detach, --listen, --remote, --metrics, --worker-key, --stall-limit,
    --join-timeout, --ready-file, --json]
  worker: [--cluster, --join, --key, --name, --host, --join-timeout, --ready-file]
keys:
  topology:
    .: [version, profile, shape, host, links, switch, transport, qos, manager, overrides, devices, compatibility,
      faults]
    shape: [kind, xpus, planes, parallel, xpus_per_leaf, spines, uplinks, radix, oversubscription, dimensions, dims,
      spares, xpus_per_host, hosts_per_segment, tors, scale_up, switches, cables]
    shape.uplinks: [rate, efficiency, delay, jitter, loss, corrupt, duplicate, reorder, retrain, length, optics, fec,
      ber, retry, replay_buffer, flow_control, headroom, credits, storm, flit, flit_overhead, training,
      training_failure]
    shape.scale_up: [rate, efficiency, delay, jitter, loss, corrupt, duplicate, reorder, retrain, length, optics, fec,
      ber, retry, replay_buffer, flow_control, headroom, credits, storm, flit, flit_overhead, training,
      training_failure]
    shape.cables[]: [rate, efficiency, delay, jitter, loss, corrupt, duplicate, reorder, retrain, length, optics, fec,
      ber, retry, replay_buffer, flow_control, headroom, credits, storm, flit, flit_overhead, training,
      training_failure, endpoints]
    host: [rate, latency, load_latency, call_cost, step_cost, offload_cost, small_rate]
    links: [rate, efficiency, delay, jitter, loss, corrupt, duplicate, reorder, retrain, length, optics, fec, ber,
      retry, replay_buffer, flow_control, headroom, credits, storm, flit, flit_overhead, training, training_failure]
    switch: [latency, buffer, reduce_slots, reduce_efficiency, ecn, ecn_probability, trim, pause_above, hash_seed]
    transport: [mtu, header, window, give_up, burst, recovery, congestion, paths, telemetry, least_timeout,
      kernel_latency]
    qos: [classes, lanes, watchdog]
    qos.classes[]: [name, match, priority, weight]
    manager: [detect, converge, damping, seed]
    overrides[]: [match, set]
    overrides[].set: [rate, efficiency, delay, jitter, loss, corrupt, duplicate, reorder, retrain, length, optics,
      fec, ber, retry, replay_buffer, flow_control, headroom, credits, storm, flit, flit_overhead, training,
      training_failure, latency, buffer, reduce_slots, reduce_efficiency, ecn, ecn_probability, trim, pause_above,
      hash_seed]
    devices[]: [match, firmware, rates, mtu, selective, spray, controllers]
    compatibility[]: [match, firmware, neighbour, action, without, rate]
    faults[]: [down, up, flap, degrade, drop, blackhole, partition, kill, restart, pause, miscompute, miswire, fail,
      at, step, after, standing, duration, until, mtbf, mttr, every, times, set, nth]
    faults[].set: [rate, efficiency, delay, jitter, loss, corrupt, duplicate, reorder, retrain, length, optics, fec,
      ber, retry, replay_buffer, flow_control, headroom, credits, storm, flit, flit_overhead, training,
      training_failure]
  drill:
    .: [version, topology, set, seed, time_limit, ranks, spares, job, faults, deaths, expect]
    job: [collective, workload, size, dtype, op, algo, iters, root, program, flows, script, module, args, nnodes,
      max_restarts, compute_rate, params, ranks, spares, job]
    expect: [ok, error, invariants, same_results, all_faults_fire, time, p50, p95, p99, recovery, slowdown, counters,
      diagnosis, jobs]
    expect.time: [min, max]
    expect.p50: [min, max]
    expect.p95: [min, max]
    expect.p99: [min, max]
    expect.recovery: [min, max]
    expect.slowdown: [min, max]
    expect.counters: [frame_hops, wire_bytes, lost, corrupted, congestion_drops, retransmitted, link_replays,
      switch_reductions, switch_copies, duplicated, reordered, crc_drops, duplicate_drops, timeouts, stale_drops,
      port_failovers, path_failovers, host_fallbacks, pauses, watchdog_trips, marked, trimmed, queue_bytes_met,
      partition_refusals]
    expect.diagnosis: [cause, where]
    expect.jobs.any: [ok, time, p50, p95, p99]
    expect.jobs.any.time: [min, max]
    expect.jobs.any.p50: [min, max]
    expect.jobs.any.p95: [min, max]
    expect.jobs.any.p99: [min, max]
  job file:
    .: [version, isolation, jobs]
    jobs[]: [collective, workload, size, dtype, op, algo, iters, root, program, flows, script, module, args, nnodes,
      max_restarts, compute_rate, params, ranks, spares, name, xpus, background, reserve]
    jobs[].reserve: [traffic_class, priority, bandwidth, reduce_slots]
bundled:
  topologies: [copper-rack, hpn-15360, hpn, htsim, infiniband, nvlink-72, nvlink-a100, nvlink, plain, rocev2,
    sue-1024, sue, tcp, torus, ualink-racks, ualink, ub-mesh, uec, upn512-512, upn512]
  drills: [black-hole, dead-plane, dead-spine, dead-xpu, firmware-mismatch, flapping-optic, hot-spare, incast,
    link-flap, lossy-link, old-firmware, one-way-link, partition, random-failures, silent-corruption, straggler,
    swapped-cables, switch-restart, training-failure, wrong-class]
python:
  names: [Aborted, AccessError, CollectiveMismatch, ConfigError, CongestionController, Deadlock, Dispatched,
    FabricError, Group, GroupWindow, Handle, PeerUnreachable, ProgramError, Result, TimeLimit, Window, WrongResult,
    Xpu, fold, run, run_async, Xpu.allgather, Xpu.allreduce, Xpu.alltoall, Xpu.barrier, Xpu.broadcast, Xpu.combine,
    Xpu.compute, Xpu.dispatch, Xpu.gather, Xpu.group_window, Xpu.now, Xpu.recv, Xpu.recv_any, Xpu.reduce,
    Xpu.reduce_scatter, Xpu.rng, Xpu.scatter, Xpu.send, Xpu.shrink, Xpu.split, Xpu.start_send, Xpu.step, Xpu.window,
    Group.allgather, Group.allreduce, Group.alltoall, Group.barrier, Group.broadcast, Group.combine, Group.compute,
    Group.dispatch, Group.gather, Group.group_window, Group.recv, Group.recv_any, Group.reduce, Group.reduce_scatter,
    Group.scatter, Group.send, Group.shrink, Group.split, Group.start_send, Group.window, Window.compare_swap,
    Window.fetch_add, Window.flush, Window.free, Window.get, Window.load, Window.pull, Window.pull_stream,
    Window.push, Window.push_stream, Window.put, Window.store, Window.wait_until, GroupWindow.compare_swap,
    GroupWindow.fetch_add, GroupWindow.flush, GroupWindow.free, GroupWindow.get, GroupWindow.load, GroupWindow.pull,
    GroupWindow.pull_reduced, GroupWindow.pull_stream, GroupWindow.push, GroupWindow.push_all,
    GroupWindow.push_stream, GroupWindow.put, GroupWindow.store, GroupWindow.wait_until, Handle.done,
    CongestionController.on_ack, CongestionController.on_loss, CongestionController.on_timeout]
  keywords of run: [seed, set, faults, workers, ranks, spares, time_limit, stall_limit, params, flows, collective,
    workload, job, size, dtype, op, algo, root, iters, script, module, args, nnodes, max_restarts, compute_rate,
    verbose, out, capture]
  parameters:
    fold: [op, operands]
    Xpu.allgather: [x, algo]
    Xpu.allreduce: [x, op, algo]
    Xpu.alltoall: [xs, algo]
    Xpu.barrier: [algo]
    Xpu.broadcast: [x, root, algo]
    Xpu.combine: [outputs, got, weights, algo]
    Xpu.compute: [duration]
    Xpu.dispatch: [tokens, experts, num_experts, algo, compress]
    Xpu.gather: [x, root, algo]
    Xpu.group_window: [array]
    Xpu.recv: [peer, tag]
    Xpu.recv_any: [tag]
    Xpu.reduce: [x, root, op, algo]
    Xpu.reduce_scatter: [x, op, algo]
    Xpu.scatter: [x, root, algo]
    Xpu.send: [peer, x, tag]
    Xpu.shrink: [replace]
    Xpu.split: [color, key]
    Xpu.start_send: [peer, x, tag]
    Xpu.step: []
    Xpu.window: [array]
    GroupWindow.compare_swap: [peer, index, expected, new]
    GroupWindow.fetch_add: [peer, index, value]
    GroupWindow.flush: []
    GroupWindow.free: []
    GroupWindow.get: [peer, index, count]
    GroupWindow.load: [peer, index]
    GroupWindow.pull: [peer, batch, compress]
    GroupWindow.pull_reduced: [index, count, op]
    GroupWindow.pull_stream: [peer, batch, compress]
    GroupWindow.push: [peer, batch, signal, ack, compress]
    GroupWindow.push_all: [index, x, signal]
    GroupWindow.push_stream: [peer, batch, signal, ack, compress]
    GroupWindow.put: [peer, index, x, signal]
    GroupWindow.store: [peer, index, value]
    GroupWindow.wait_until: [index, comparison, value]
    Handle.done: []
commands:
  - line: run shown.yaml --size 4KiB --fault flap=nic3-sw0,at=1us,duration=1us --workers 0
    status: 0
    fields: [algorithms, burst, counters, counters.congestion_drops, counters.corrupted, counters.crc_drops,
      counters.duplicate_drops, counters.duplicated, counters.frame_hops, counters.host_fallbacks,
      counters.link_replays, counters.lost, counters.marked, counters.partition_refusals, counters.path_failovers,
      counters.pauses, counters.port_failovers, counters.queue_bytes_met, counters.reordered, counters.retransmitted,
      counters.stale_drops, counters.switch_copies, counters.switch_reductions, counters.timeouts, counters.trimmed,
      counters.watchdog_trips, counters.wire_bytes, digest, faults, 'faults[].fired_us', 'faults[].flap', flows, jobs,
      'jobs[].background', 'jobs[].name', 'jobs[].ok', 'jobs[].p50_us', 'jobs[].p95_us', 'jobs[].p99_us',
      'jobs[].partition_key', 'jobs[].steps_us', 'jobs[].time_us', 'jobs[].work', 'jobs[].xpus', ok, processes, ranks,
      'ranks[].device', 'ranks[].error', 'ranks[].ok', 'ranks[].rank', 'ranks[].result', 'ranks[].time_us', seed,
      steps_us, time_us, timeline, 'timeline[].event', 'timeline[].time_us', 'timeline[].what', version, wall_s,
      warnings]
  - line: run overrides.yaml --collective reduce --size 4KiB --dtype bf16 --op max --root 1 --algo ring --iters 2
      --workers 0
    status: 0
  - line: run custom.yaml --program allreduce.py --workers 0
    status: 0
    returned: [[3.0, 6.0, 9.0, 12.0], [3.0, 6.0, 9.0, 12.0], [3.0, 6.0, 9.0, 12.0]]
  - line: run classes.yaml --flows flows.csv --workers 0
    status: 0
    fields: ['flows[].dst', 'flows[].end_us', 'flows[].size', 'flows[].src', 'flows[].start_us']
  - line: run links.yaml --program counter.py --param draws=2 --workers 0
    status: 0
    returned: [{counter: 8, each ticket drawn once: true}, null, null, null]
  - line: run management.yaml --size 1KiB --workers 0
    status: 0
    fields: ['faults[].miswire']
  - line: run own-fabric.yaml --program lock.py --ranks 2 --param rounds=2 --workers 0
    status: 0
    returned: [6, 6]
  - line: run long-cables.yaml --program moe.py --param compress=fp8 --workers 0
    status: 0
  - line: run imported.yaml --algo one_shot.py --size 1KiB --workers 0
    status: 0
  - line: run calibrated.yaml --size 16KiB --algo ring --set transport.congestion=delay_controller.py --workers 0
    status: 0
  - line: run plain --program groups.py --ranks 3 --workers 0
    status: 0
    returned: [null, null, null]
  - line: run plain --program memory.py --ranks 2 --workers 0
    status: 0
    returned: [null, null]
  - line: run plain --program elastic_training.py --ranks 2 --spares 1 --fault kill=xpu1,step=2 --workers 0
    status: 0
    fields: ['faults[].kill']
  - line: run two_racks.yaml --job jobs.yaml --workers 0
    status: 0
    fields: ['jobs[].late', 'jobs[].target_us', 'ranks[].job']
  - line: run plain --ranks 2 --size 1KiB --fault down=nic1-sw0 --set transport.give_up=100us --workers 0
    status: 1
    fields: ['faults[].down', 'ranks[].error.message', 'ranks[].error.ranks', 'ranks[].error.type']
  - line: drill drill.yaml --ranks 3 --workers 0
    status: 0
    fields: [drills, 'drills[].checks', 'drills[].checks[].got', 'drills[].checks[].name', 'drills[].checks[].ok',
      'drills[].checks[].wanted', 'drills[].name', 'drills[].ok', 'drills[].recovery_us', 'drills[].result',
      'drills[].slowdown', ok, version]
  - line: drill dead-plane.yaml --workers 0
    status: 0
  - line: drill hot-spare.yaml --workers 0
    status: 0
  - line: drill exported.yaml --workers 0
    status: 0
  - line: drill exported-controller.yaml --workers 0
    status: 0
  - line: drill shrunk/drill.yaml --workers 0
    status: 1
  - line: bench allreduce plain -g 2 -b 1K -e 4K -f 4 -n 1 -w 1 -c 1 -d float -o sum
    status: 0
    fields: [burst, name, ok, ranks, rows, 'rows[].algbw_GBps', 'rows[].algo', 'rows[].busbw_GBps', 'rows[].count',
      'rows[].dtype', 'rows[].op', 'rows[].p50_us', 'rows[].p95_us', 'rows[].p99_us', 'rows[].root', 'rows[].size',
      'rows[].time_us', 'rows[].wrong', seed, topology, version]
  - line: bench put plain -g 2 -b 8 -e 8 -n 2
    status: 0
    fields: ['rows[].iterations', 'rows[].max_us', 'rows[].messages_per_us', 'rows[].min_us', 'rows[].p999_us',
      'rows[].peak_GBps', 'rows[].stdev_us']
  - line: bench allreduce calibrated.yaml --against allreduce.log -e 64K
    status: 0
    fields: [log, mean_error, mean_error_from_1MiB, 'rows[].error', 'rows[].log_time_us', skipped, 'skipped[].size']
  - line: compare upn512 rocev2 --ranks 2 --size 4KiB --sweep algo=ring,tree --fault flap=nic0-*,duration=1us --cores
      1
    status: 0
    fields: [ok, rows, 'rows[].Gbps_per_xpu', 'rows[].algorithms', 'rows[].busbw_GBps', 'rows[].cabled_Gbps_per_xpu',
      'rows[].clean_time_us', 'rows[].cost', 'rows[].cost_per_GBps', 'rows[].cost_us_per_step', 'rows[].digests',
      'rows[].error', 'rows[].failures_per_year', 'rows[].joules_per_step', 'rows[].ok', 'rows[].optics_cost',
      'rows[].optics_watts', 'rows[].p99_us', 'rows[].ranks', 'rows[].share', 'rows[].slowdown', 'rows[].spread',
      'rows[].step_us', 'rows[].sweep', 'rows[].time_max_us', 'rows[].time_min_us', 'rows[].time_us',
      'rows[].topology', 'rows[].unpriced_cables', 'rows[].warnings', 'rows[].watts', 'rows[].watts_per_GBps', seeds,
      title, version]
  - line: compare plain --ranks 2 --size 1KiB --time-limit 1ns --cores 1
    status: 1
    fields: ['rows[].error.failed_seeds', 'rows[].error.message', 'rows[].error.seed', 'rows[].error.type']
  - line: check rocev2
    status: 0
    fields: [bisection, bisection.Gbps, bisection.half, bisection.tried_every_half, cables, cost, devices,
      failures_per_year, faults, longest_path, longest_path.between, longest_path.cables, name, optics, optics.cost,
      optics.failures_per_year, optics.watts, parts, parts.cables, 'parts.cables[].Gbps', 'parts.cables[].cost',
      'parts.cables[].count', 'parts.cables[].failures_per_year', 'parts.cables[].optics', 'parts.cables[].watts',
      parts.nics, 'parts.nics[].Gbps', 'parts.nics[].cost', 'parts.nics[].count', 'parts.nics[].ports',
      'parts.nics[].watts', parts.routers, parts.switches, 'parts.switches[].Gbps', 'parts.switches[].cost',
      'parts.switches[].count', 'parts.switches[].ports', 'parts.switches[].watts', shape, single_points_of_failure,
      'single_points_of_failure[].kind', 'single_points_of_failure[].name', 'single_points_of_failure[].parts',
      switches, unpriced_cables, version, warnings, watts, xpus]
  - line: chaos plain --runs 1 --ranks 2 --cores 1
    status: 0
    fields: [failures, ok, paths, paths.rerouted, runs, seed, typed_errors, version, wall_s]
  - line: import ring.txt --out new.yaml
    status: 0
    fields: [cables, format, notes, switches, version, warnings, xpus]
  - line: import sizes.txt --ranks 4 --count 5 --out new.csv
    status: 0
    fields: [bytes, flows, ranks]
  - line: diagnose ../runs/lossy
    status: 0
    fields: [findings, 'findings[].advice', 'findings[].cause', 'findings[].evidence', 'findings[].where', version]
  - line: replay ../runs/barrier
    status: 0
    fields: [matches, recorded_digest]
  - line: list
    status: 0
    fields: [drills, 'drills[].name', topologies, 'topologies[].name', version]
