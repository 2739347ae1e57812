"""Alembic runs this for `Database.open`, which has begun the transaction."""

from alembic import context

from pipelines.store.schema import VERSION_TABLE

context.configure(context.config.attributes["connection"], version_table=VERSION_TABLE)
context.run_migrations()
