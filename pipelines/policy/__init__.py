"""The policy's rules, and the reports that come of judging findings by them.

Judging runs in the policy actor or in a batch job. The command and the replicas read the file.
"""
