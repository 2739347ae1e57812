"""The analyzer and the policy actor as Ray Serve deployments, and what all actors need.

That is calls to each other, leases, metrics and traces. Replicas use these too.
"""
