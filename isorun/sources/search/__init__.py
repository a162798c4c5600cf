"""Runs that a search proposes."""
