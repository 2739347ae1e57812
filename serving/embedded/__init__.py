"""The Ray that a command's process starts for itself, and what each of its workers does first."""
