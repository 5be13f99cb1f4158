"""A checked job from its options; job files, and what their jobs reserve."""
