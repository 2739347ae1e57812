"""The flags, the profile and the policy in force. The command and each replica read them."""
