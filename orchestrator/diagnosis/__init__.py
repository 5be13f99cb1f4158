"""Says why a run went as it did, from an observation alone."""
