"""Says more about a fault: its stage, its pattern, and a way to reproduce it. It never changes a verdict."""
