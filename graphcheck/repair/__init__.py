"""`fix`: searches for a file that passes. A package named `fix` would hide the function of that name."""
