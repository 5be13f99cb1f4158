"""Algorithms in the XML of MSCCL, which RCCL reads too. Each of these imports only from those below it.

interpreter.py  runs one rank's thread blocks
costs.py        what their steps take with a library
checked.py      a file with all that is known of it before it runs
races.py        the pairs of steps that touch one chunk, and that nothing orders
dataflow.py     what each chunk holds at the end, and whether the collective wants that
order.py        what each step waits for
memory.py       where a rank's three buffers lie
reading.py      attributes become a `Schedule`
elements.py     XML becomes elements that know their lines
schedule.py     ranks, thread blocks and steps

A file has no branches, so its races, deadlocks and result follow from its text, and need no run to be found.
"""
