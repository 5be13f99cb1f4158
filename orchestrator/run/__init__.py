"""Running one job on one fabric."""
