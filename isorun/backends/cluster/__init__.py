"""What Slurm, Ray and ssh have in common: nodes that come and go, and can be lost."""
