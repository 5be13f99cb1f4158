"""The jobs of a run."""

from fabriclab.model.job import Job

JobSet = Job
