"""The analyzer and the policy actor as Serve's processes, and what every actor needs from Ray."""
