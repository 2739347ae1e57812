"""The files of rows and reports that replicas write, and that batch jobs and notebooks read."""
