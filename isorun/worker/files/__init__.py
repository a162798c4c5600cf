"""Observes which files a training imports, reads and replaces, and serves it the code of a snapshot."""
