"""A model as it is deployed: one candidate, or several that each hold a part of it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, TypeVar

Part = TypeVar("Part", covariant=True)
Other = TypeVar("Other")


@dataclass(frozen=True)
class Deployment(Generic[Part]):
    """What runs once, on the prompt, and on each later step. One part may have several of these roles."""

    encoder: Part | None
    prompt: Part
    step: Part
    others: tuple[str, ...] = ()  # files beside them that have no role
    name: str | None = None  # as the user spelled it, where that is not the label of a part
    # Before a decoder that takes embeddings: what makes the features of pictures, and what embeds tokens.
    vision: Part | None = None
    embedding: Part | None = None

    @staticmethod
    def whole(part: Other) -> Deployment[Other]:
        """Return the deployment of a model in one piece."""
        return Deployment(None, part, part)

    @property
    def front(self) -> list[Part]:
        """The parts that run before the decoder."""
        return [part for part in (self.vision, self.embedding, self.encoder) if part is not None]

    @property
    def parts(self) -> list[Part]:
        """Each part once, in the order in which they run."""
        parts: list[Part] = []
        for part in (*self.front, self.prompt, self.step):
            if not any(part is known for known in parts):
                parts.append(part)
        return parts

    def map(self, function: Callable[[Part], Other]) -> Deployment[Other]:
        """Return the deployment with `function` applied once to each part."""
        made = {id(part): function(part) for part in self.parts}
        return Deployment(
            made.get(id(self.encoder)),
            made[id(self.prompt)],
            made[id(self.step)],
            self.others,
            self.name,
            vision=made.get(id(self.vision)),
            embedding=made.get(id(self.embedding)),
        )
