"""Runs a sweep's nodes through Slurm, in the current job or in jobs that isorun submits."""
