"""Making reads and writes of large arrays cost the rows that they touch."""
