"""The signals that need no profile, one to a file. An analyzer runs them on batches of windows."""
