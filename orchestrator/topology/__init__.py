"""From a topology file to the plan of each device, in one direction.

`keys` has the file's schema. `shapes` and `faults` read their parts of it, and `bring_up` finds out what is
really cabled. `loading` puts those together as a `Topology`. `planning` derives what each device is told, and
`analysis` what `check` reports.
"""
