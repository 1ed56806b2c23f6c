"""A folder for each runtime that has its own converter and files. Start with `driver.py`, which each fulfils.

All but a folder's `__init__.py` runs in the worker, whose environment may hold only numpy and that runtime.
"""
