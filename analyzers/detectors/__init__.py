"""The signals that calibration fits to one model, in a profile. An analyzer runs them."""
