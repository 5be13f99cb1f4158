"""Exactly-once delivery of messages, in any order, over paths that lose and damage frames. Private.

`endpoint` is the way in. It makes `connection`s to each peer, with the settings that `negotiation` gives.

    queue_pairs  spreads a peer's messages over several connections
    sender       cuts messages into segments, and sends them as its window allows
    scoreboard   which segments are in flight, acknowledged or lost
    recovery     finds losses, by SACK and by timeout, and retransmits; `liveness` says when to give up
    throttle     holds a sender to the cwnd and rate of a controller from `congestion`
    burst_governor  keeps a sender to single frames while it contends with others
    paths        which ports and paths a sender uses: spraying, ECMP or pinned; see also `weighted_sender`
    scheduler    whose frame a port sends next
    receiver     drops duplicates and acknowledges; `reassembly` puts messages together
"""
