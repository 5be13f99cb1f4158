"""Reading files as people save them, and saying where a mistake is."""
