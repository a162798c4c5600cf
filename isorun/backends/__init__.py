"""Where a sweep's nodes come from: this machine, or Slurm."""
