"""The happens-before checker of `--races`. docs/races.md has the rule that it applies.

It only listens: it sends nothing and sets no timer, so a run is the same with it as without. All ranks of a
checked job are in one process, and share one checker. Each of these imports only from those below it.

rewriting.py     makes the user's code report what it does to arrays, as that code is loaded
marks.py         finds the intended races and the flag reads in a file
hooks.py         what rewritten code calls
numpy_calls.py   which elements each function and method touches
checker.py       a job's checker, and each rank's part in it: messages, collectives, ends and deaths
remote.py        a rank's puts, gets and atomics, from their start to their completion
local.py         a rank's own accesses, and what it knows
judge.py         compares each access with the earlier ones, and forgets those that no longer matter
explaining.py    says why two accesses race, and what would cure that
history.py       the accesses to one array, indexed by address
order.py         what is known to come before what
counters.py      what a wait on a counter proves
regions.py       the bytes that an access touches
sites.py         the line at which it was started
"""
