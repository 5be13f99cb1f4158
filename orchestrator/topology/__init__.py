"""From a topology file to the plan of each device, in one direction: file, model, plan.

- File. `schema` is the whole of a topology file. `keys` has its plain sections, and `shapes` and `faults` the
  two sections whose keys depend on a kind.
- Model. `loading` checks a file and builds a `Topology` from it, once. On the way, `bring_up` trains the
  links and finds out what is really cabled.
- Plan. `planning` derives from a `Topology` what each device is told, and `analysis` what `check` reports.
"""
