"""Derives from a topology what each device is told, defaults included."""
