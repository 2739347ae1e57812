"""Alembic's scripts. Each file in `versions/` brings the schema one version forward."""
