"""Congestion controllers, each written as a user's would be, against the interface in `controller`.

A built-in controller has one home: a module here whose class gives its name and its traits, and registers
itself (see `built_in`). The rest of fabriclab asks `choice` for a controller's traits, and never tests its
name. So a new controller is one new file in this package.
"""
