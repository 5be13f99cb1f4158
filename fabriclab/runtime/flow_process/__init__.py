"""Stands in for all of a run's devices at `--fidelity flow`.

It answers the same requests as a `LogicalProcess`. So the clock, the faults, the managers and the verdicts
are the ones that frames have, and only what happens between them is different.

    process    answers the clock's requests, and obeys the commands of faults and managers
    stalls     complains of silent peers, gives them up, and notes starvation
    readings   what is read off the devices
    jobs       starts and ends the jobs
"""
