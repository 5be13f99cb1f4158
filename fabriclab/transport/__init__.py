"""Exactly-once delivery of messages, in any order, over paths that lose and damage frames. Private.

`endpoint` is the way in. Each direction of a connection has a `sender` and a `receiver`, and each
port a `lane` that decides whose frame goes next. A sender's `paths` says which lanes it may use, and
its `throttle` how fast, by a controller from `congestion`.
"""
