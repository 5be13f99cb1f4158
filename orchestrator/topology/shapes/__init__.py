"""The kinds of shape: which switches a fabric has, and how they and the NICs are cabled.

Each kind is one class in one module of `kinds`, and nothing else names it. `shape.FabricShape` has all that a
kind can say about itself, and `entries` finds the kinds and checks a user's keys against them.
"""
