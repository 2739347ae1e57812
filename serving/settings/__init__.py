"""What the operator has chosen: flags and variables, the profile, and the policy in force.

The command reads the settings, and each replica gets a copy.
"""
