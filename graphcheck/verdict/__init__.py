"""From what was measured to pass, mismatch or error, for `compare`, `diff`, `ops` and `zoo`.

`evidence` is what a check showed, `excuses` says when an output over its limit is not wrong, `severity` when
a finding is only a warning, and `decision` gives the verdict. Nothing here imports torch, since `diff`, `ops`
and `zoo` decide in processes that never do.

A new excuse needs its proof and its bound, and a case in tests/situations with a real fault that looks the
same.
"""

from graphcheck.verdict.decision import nothing_compared, verdict
from graphcheck.verdict.evidence import Evidence, State

__all__ = ["Evidence", "State", "nothing_compared", "verdict"]
