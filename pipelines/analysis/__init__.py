"""Turns snapshots into findings and keeps the histories, in an analyzer or in a batch job."""
