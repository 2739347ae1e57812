"""These files share one server of the default model, with keys and in enforce mode."""
