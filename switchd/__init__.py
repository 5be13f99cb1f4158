"""The switch. Private.

`switch` forwards each frame, by the port that `load_balancing` picks and in the lane that `virtual_lanes`
gives, into the queues of an `egress`. Frames for the switch itself go to its reduction `engine`.
"""
