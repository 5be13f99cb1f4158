"""A training step of a large language model, behind `--workload llm`.

    model          a model's shape, its parameters and its FLOPs; models.toml has the bundled ones
    layout         how the work is split over ranks
    misfits        the layouts that are refused, and the nearest that are not
    operations     what a rank does in a step: computing, and calls on streams
    blocks         the operations of one layer, the embedding and the output layer
    schedule       the passes of each pipeline stage, in order. Every fidelity runs this one description
    footprint      the memory that an xPU would need
    frames         runs the schedule on one rank, with checked data
    flows          runs it for all ranks at `--fidelity flow`
    fast_forward   times calls from their rehearsals while no fault or other job can touch them
    rehearsal      solves one call on an idle copy of the fabric
    account        where the time of a step went

Times are picoseconds.
"""
