"""The method: matching by value, resynchronizing after a fault, and blame."""
