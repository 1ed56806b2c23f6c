"""Layer dumps: one reader for each format, chosen by content. Listing a dump imports no torch.

A new format is a module whose `runs(folder, file_names)` returns a `Run` for each dump that it recognizes
there, listed in `_READERS` of `find.py`. A `Run` opens to a `Dump`, whose entries are read only when asked
for. Make each with `attempt`, so that one that fails becomes a gap. `scripts/fuzz-cann` fuzzes the CANN
reader, and saves what it finds where the tests replay it.
"""

from graphcheck.dumps.dump import Dump
from graphcheck.dumps.find import open_dump

__all__ = ["Dump", "open_dump"]
