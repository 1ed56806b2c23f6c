"""What only a low precision can get wrong: scales, grids and overflow."""
