"""Logs the files that a training imports, reads and overwrites.

With `snapshot: true`, it also makes the training read its code as it was when the sweep began.
"""
