"""The kinds of job, one to a module. Workloads and PyTorch scripts have packages of their own.

A kind is a subclass of `base.Program`. It holds the job's checked figures, and knows how to read them from
options, what a rank runs, and all that the orchestrator asks about the job.
"""
