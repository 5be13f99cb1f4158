"""Results as text for a person, and in the formats of other tools."""
