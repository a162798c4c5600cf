"""From what a run prints and logs to numbers. Nodes use it while a run is alive, and the results afterwards."""
