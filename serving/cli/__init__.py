"""The `headwatch` commands, one to a file. They run in the command's own process."""
