"""Where and when a waiting run may start."""
