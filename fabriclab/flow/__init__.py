"""A fabric without frames, for `--fidelity flow`. Each message is a flow, with its max-min fair rate.

    fluid         moves the flows on in time, and has the rates solved again when they or the fabric change
    silences      the flows whose paths are broken, with their probes and timeouts
    transfers     sets of flows: messages that go at their own rates, and streams that move in step
    router        the way and the paths of each flow, as the xPUs, NICs and switches would choose them
    legs          the network that each flow takes, and its relays
    steering      the paths of each leg, less the silent and late ones that its connection has left
    spraying      the paths of sprayed flows
    walking       the paths of hashed and pinned flows
    port_groups   the ports among which a NIC or switch chooses
    connections   the settings of each connection, and the paths that it has left
    network       the present state of each link, and the routes that the managers have given out
    fair_share    the rates, by progressive filling
    segments      the parts of paths that flows have in common

Times are picoseconds, amounts are bytes of payload, and rates are bytes a picosecond.
"""
