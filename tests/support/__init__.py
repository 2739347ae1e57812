"""What tests in several folders share: servers, models, clients and independent oracles."""
