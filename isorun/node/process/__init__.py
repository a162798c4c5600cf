"""Starting, watching and ending the process trees of attempts."""
