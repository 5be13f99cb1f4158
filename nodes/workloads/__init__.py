"""The built-in jobs. Each checks every byte that it gets."""
