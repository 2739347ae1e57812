"""Rules, and the reports that come of applying them in the policy actor or in a batch job."""
