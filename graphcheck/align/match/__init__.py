"""Pairs the results of the two sides by value, and measures each pair against its limit."""
