"""Find the one layer that converted wrongly."""
