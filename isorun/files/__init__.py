"""Reads the log of the files that an attempt opened.

The log shows which code and packages the attempt used, and whether it and another run wrote to the same file.
"""
