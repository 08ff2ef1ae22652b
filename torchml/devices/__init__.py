"""Device selection, and data transfers between the host and an accelerator."""
