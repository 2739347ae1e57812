"""Works out which tokens of a prompt are untrusted, in the replica or in the offline engine."""
