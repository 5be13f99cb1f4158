"""Made-up logs in the layouts of nccl-tests."""

OLD = """\
# nThread 1 nGpus 2 minBytes 1 maxBytes 8589934592 step: 2(factor) warmup iters: 5 iters: 20 validation: 0
#   Rank  0 Pid 7 on box device  0 [0x00] GPU
#   Rank  1 Pid 7 on box device  1 [0x00] GPU
#       size         count    type   redop     time   algbw   busbw  error     time   algbw   busbw  error
box:7:7 [0] NCCL INFO Launch mode Parallel
           0             0   float     sum    30.10    0.00    0.00    N/A    30.05    0.00    0.00    N/A
        4096          1024   float     sum    32.00    0.13    0.13  0e+00    31.00    0.13    0.13  0e+00
      262144         65536   float     sum    40.00    6.55    6.55  0e+00    41.00    6.39    6.39  0e+00
      262144         65536   float     sum    50.00    5.24    5.24  0e+00    41.00    6.39    6.39  0e+00
  2147483648     536870912   float     sum    16000  134.22  134.22    N/A    16000  134.22  134.22    N/A
  4294967296    1073741824   float     sum    320
"""
NEW = """\
[1,0]<stdout>:# Collective test starting: broadcast_perf
[1,0]<stdout>:   4096  2048  half  none  1  32.00  0.13  0.13  0  31.0  0.13  0.13  N/A  2026-01-01
[1,0]<stdout>:   8192  16384  f4e2m1  none  1  32.00  0.26  0.26  0  31.0  0.26  0.26  0
"""
SIZES = (4096, 65_536, 4 * 2**20)
# The redop, the root, whether the count is of one rank's piece, and the last cell.
LAYOUTS = {
    "allreduce": ("sum", -1, False, "0"),
    "reduce": ("sum", 1, False, "0"),
    "broadcast": ("none", 1, False, "0"),
    "reduce_scatter": ("sum", -1, True, "0"),
    "allgather": ("none", -1, True, "0"),
    "alltoall": ("none", -1, True, "N/A"),
    "gather": ("none", 1, True, "0"),
    "sendrecv": ("sum", -1, False, "N/A"),
}


def time_of(size):
    return round(20 + size / 20_000, 2)


def printed(program, ranks, sizes=SIZES, *, named=True, host="node", first_pid=100, inside=""):
    """`inside` stands where NCCL's debug lines do: between a row's root and its times."""
    redop, root, in_pieces, last = LAYOUTS[program]
    factor = 2 * (ranks - 1) / ranks if program == "allreduce" else (ranks - 1) / ranks if in_pieces else 1
    lines = [f"# Collective test starting: {program}_perf"] if named else []
    lines.append("# nThread 1 nGpus 1 minBytes 8 maxBytes 8 step: 2(factor) warmup iters: 1 iters: 20")
    lines += [
        f"#  Rank {n:2} Group  0 Pid {first_pid + n} on {host} device 0 [0x00] GPU" for n in range(ranks)
    ]
    lines.append("#  size  count  type  redop  root  time  algbw  busbw #wrong  time  algbw  busbw #wrong")
    for size in sizes:
        count = size // 4 // (ranks if in_pieces else 1)
        rates = [size / time / 1000 for time in (time_of(size), 0.99 * time_of(size))]
        first, second = (f"{size / rate / 1000:9.2f} {rate:7.2f} {rate * factor:7.2f}" for rate in rates)
        lines.append(
            f"{size:12} {count:13} {'float':>9} {redop:>7} {root:7}{inside}{first}       0{second} {last:>7}"
        )
    return "\n".join([*lines, "# Out of bounds values : 0 OK", "# Avg bus bandwidth    : 7.1", ""])
