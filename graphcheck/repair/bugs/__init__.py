"""Repairs of conversion bugs: general moves, tried in the order that the stage at fault suggests."""
