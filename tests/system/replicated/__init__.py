"""These files share one server with two replicas and two analyzers."""
