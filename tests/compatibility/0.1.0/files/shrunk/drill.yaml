# Run 7 of the chaos campaign with seed 0, shrunk.
version: 1
topology: upn512
set: {links.jitter: 20ns}
seed: 806337738
job: {program: code/race.py}
faults:
- {flap: sw0-nic7, duration: 1789ns, at: 6444ns}
expect: {invariants: true}
time_limit: 323618493ns
