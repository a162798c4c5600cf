"""Decides which logged values count, how runs rank, and which runs are still to be made.

Other packages get these answers only from here. Nothing here reads a clock or a disk.
"""
