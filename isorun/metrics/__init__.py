"""Turns what a run prints and logs into numbers, both while it runs and when results are read later."""
