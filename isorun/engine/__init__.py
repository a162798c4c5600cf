"""The I/O around the scheduler: the loop that drives it, and what comes before and after that loop."""
