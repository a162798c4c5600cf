"""Where a sweep's nodes come from: this machine, ssh hosts, Ray or Slurm."""
