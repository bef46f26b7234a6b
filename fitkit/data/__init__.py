"""Whatever the user brings, turned into batches."""
