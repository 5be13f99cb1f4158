"""A fabric without frames, for `--fidelity flow`. Each message is a flow, with its max-min fair rate.

    fluid        moves the flows on in time, and has the rates solved again when they or the fabric change
    router       finds the way and the paths of each flow, as the xPUs, NICs and switches would
    network      the present rate and delay of each link, and the routes that the managers have given out
    fair_share   the rates, by progressive filling
    segments     the parts of paths that flows have in common

Times are picoseconds, amounts are bytes of payload, and rates are bytes a picosecond.
"""
