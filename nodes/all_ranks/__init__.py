"""A job at `--fidelity flow`, where one coroutine stands for all its ranks.

    group          `AllRanks`, whose calls a program's `flow_main` makes
    subgroups      collectives and sends on parts of the job, of which many may be in flight
    calls          one collective call, with what software adds to it
    pair           the operations of the benchmark between two ranks
    puts           puts, and how far each has got
    repeats        replays work that would come out as it did before
    phase_runner   turns the phases of `nodes.collectives.phases` into flows
    exchanges      runs the phases whose messages each go at their own rate
    timeline       when each rank is ready, and how a phase moves that on if nothing else is in the fabric
    lane_times     the same for the rings and trees of `library: nccl`
    engine_times   how long data takes through the engines
    traffic        flows as things that can be awaited, and what their messages cost

Times are picoseconds.
"""
