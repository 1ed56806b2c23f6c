"""Gives a module an `Interface`. It declares none, so its ports are the first sample's, at any size."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from graphcheck.candidates.torch.arguments import Arguments
from graphcheck.interface.ports import Interface, Origin
from graphcheck.interface.state_links import StateLinks
from graphcheck.reference.model import Case
from graphcheck.tensors.port import Port


def interface_of(
    name: str,
    case: Case,
    arguments: Arguments,
    outputs: Sequence[str],
    *,
    is_port: bool,
    port_names: Mapping[str, str],
    state: StateLinks | None,
) -> Interface:
    """Return the interface of a module that takes these `arguments` for the first case."""
    ports, input_paths = [], {}
    for path, _ in arguments.leaves:
        if path in case.inputs:
            array = case.inputs[path]
            ports.append(Port(port_names.get(path, path), array.dtype, (None,) * array.ndim))
            input_paths[ports[-1].name] = path
    return Interface(
        name=name,
        origin=Origin.FOREIGN if is_port else Origin.CONVERTED,
        inputs=ports,
        outputs=outputs,
        named_outputs=outputs,
        state=state or StateLinks.by_convention(input_paths, outputs),
        input_paths=input_paths,
        takes_any_call=True,
        noun="port" if is_port else "candidate",
    )
