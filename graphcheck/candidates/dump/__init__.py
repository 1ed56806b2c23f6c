"""A device's dump, as a candidate."""
