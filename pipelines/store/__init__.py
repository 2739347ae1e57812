"""The durable record of reports, in SQLite or PostgreSQL. Policy actors write and read it."""
