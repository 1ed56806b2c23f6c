"""Lets an exporter pass what it does not know, such as dataclasses and KV caches, as bare tensors.

Hooks on the model do the packing. A wrapper module would rename every weight and node.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from graphcheck.loading import trees
from graphcheck.loading.subject import Sample


def refill(template: Any, values: Iterable[torch.Tensor]) -> Any:
    """Return `template` with its tensors replaced, in order."""
    remaining = iter(values)
    return trees.map_tensors(lambda _: next(remaining), template)


@contextlib.contextmanager
def adapted(
    module: torch.nn.Module, unpack: Callable[[Sample], Sample] | None, *, registered: bool
) -> Iterator[None]:
    """Make a model take the exporter's arguments, and return outputs that it knows, for the block.

    Args:
        module: The model. A TorchScript one takes no hooks, and is left as it is.
        unpack: Turns the exporter's arguments into the model's; None where they are the same.
        registered: Whether the exporter knows the types that are registered with torch's pytree.
    """

    def unpack_inputs(_module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        assert unpack is not None
        sample = unpack(Sample(args, kwargs))
        return sample.args, sample.kwargs

    def flatten_output(_module: Any, _args: Any, output: Any) -> Any:
        if torch.compiler.is_dynamo_compiling() or trees.is_plain(output, registered=registered):
            return None  # which leaves the output as it is
        return tuple(trees.tensors(output))

    with contextlib.ExitStack() as stack:
        if not isinstance(module, torch.jit.ScriptModule):
            if unpack:
                stack.enter_context(
                    module.register_forward_pre_hook(unpack_inputs, with_kwargs=True, prepend=True)
                )
            stack.enter_context(module.register_forward_hook(flatten_output))
        yield
