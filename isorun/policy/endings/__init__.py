"""When an attempt must end, and what its ending means."""
