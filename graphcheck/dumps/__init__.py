"""Layer dumps: one reader for each format, chosen by content. Listing a dump imports no torch."""

from graphcheck.dumps.dump import Dump
from graphcheck.dumps.find import open_dump

__all__ = ["Dump", "open_dump"]
