"""What all the processes exchange or store: snapshots, findings, profiles and attention tokens."""
