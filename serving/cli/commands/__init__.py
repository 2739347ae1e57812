"""One module for each subcommand of `headwatch`. They run in the command's process."""
