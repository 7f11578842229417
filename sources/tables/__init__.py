"""Live tables: in databases, and in the Delta and Iceberg formats."""
