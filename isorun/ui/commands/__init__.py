"""The subcommands of `isorun`."""
