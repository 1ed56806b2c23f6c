"""Full builds of onnxruntime share one folder, and pip lets one overwrite another in silence."""

from __future__ import annotations

import shlex
from collections.abc import Mapping


def repair(installed: Mapping[str, str], python: str, *, imports: bool = True) -> str | None:
    """Say how to restore the vendor's build, given the version of each package that claims the folder."""
    if len(installed) < (2 if imports else 1):
        return None
    # The plain build is the one that arrives unasked, as a dependency.
    wanted = min(installed, key=lambda name: (name == "onnxruntime", name))
    pip = f"{shlex.quote(python)} -m pip"
    reinstall = f"{pip} install --force-reinstall --no-deps {wanted}=={installed[wanted]}"
    if others := " ".join(sorted(set(installed) - {wanted})):
        return (
            f"{' and '.join(sorted(installed))} are installed over each other. "
            f"To keep {wanted}, run `{pip} uninstall -y {others} && {reinstall}`."
        )
    return f"{wanted} is installed, but does not import. If numpy does, run `{reinstall}`."
