"""`--races` in a script: finds two uses of a tensor's bytes that nothing orders. docs/races.md has the rule.

order.py      what is known to come before what
regions.py    the bytes that a tensor covers
sites.py      the script's own line
checker.py    keeps the accesses, and judges each new one
wording.py    a race in words
operators.py  what PyTorch's operators read and write
calls.py      what a call reads and writes, and what waiting for it orders
futures.py    futures and their callbacks
events.py     what streams and events order
watch.py      puts all of these in place
"""
