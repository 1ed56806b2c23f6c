"""Full builds of onnxruntime share one folder, and pip lets one overwrite another in silence."""

from __future__ import annotations

import shlex
import sys
from collections.abc import Mapping


def repair(installed: Mapping[str, str], python: str | None) -> str | None:
    """Say how to restore the vendor's build, given the version of each package that claims the folder."""
    if len(installed) < 2:
        return None
    # The plain build is the one that arrives unasked, as a dependency.
    wanted = min(installed, key=lambda name: (name == "onnxruntime", name))
    pip = f"{shlex.quote(python or sys.executable)} -m pip"
    others = " ".join(sorted(set(installed) - {wanted}))
    return (
        f"{' and '.join(sorted(installed))} are installed over each other. To keep {wanted}, run "
        f"`{pip} uninstall -y {others} && {pip} install --force-reinstall --no-deps "
        f"{wanted}=={installed[wanted]}`."
    )
