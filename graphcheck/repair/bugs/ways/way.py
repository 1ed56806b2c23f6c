"""One setting of an exporter, in words and as code for the user's own script."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass

from graphcheck.repair.bugs.ways import decompositions
from graphcheck.repair.bugs.ways.decompositions import Depth


@dataclass(frozen=True)
class Way:
    """One setting of an exporter."""

    exporter: str  # "dynamo" or "legacy"
    _: KW_ONLY
    optimize: bool = True
    opset: int | None = None  # else the nearest to the graph's
    scripted: bool = False  # compiled by TorchScript first, which keeps branches and loops
    decomposed: Depth | None = None

    @property
    def traces(self) -> bool:
        """Whether it silently keeps only the path that the example takes."""
        return self.exporter == "legacy" and not self.scripted

    def __str__(self) -> str:
        if self.decomposed:
            return self.decomposed.value
        phrases = [f"with the {self.exporter} exporter"]
        if not self.optimize:
            phrases.append("without its optimizer")
        if self.scripted:
            phrases.append("from TorchScript")
        if self.opset:
            phrases.append(f"at opset {self.opset}")
        return ", ".join(phrases)

    def code(self, module: str, ops: Iterable[str]) -> str | None:
        """Return what does the like in the user's own export; None if torch alone cannot.

        Args:
            module: The path of the module that was exported; "" is the model itself.
            ops: Those under suspicion.
        """
        preparation = []
        arguments = "model, args"
        if self.scripted and module:
            preparation = [
                f"part = torch.jit.script(model.get_submodule({module!r}))",
                f"model.set_submodule({module!r}, part)",
            ]
        elif self.scripted:
            arguments = "torch.jit.script(model), args"
        elif self.decomposed:
            preparation = decompositions.code(self.decomposed, ops)
            if not preparation:
                return None
            arguments = "program, ()"
        export = f"torch.onnx.export({arguments}, path, {self._keywords_as_code()})"
        return "\n".join([*preparation, export])

    def _keywords_as_code(self) -> str:
        is_dynamo = self.exporter == "dynamo"
        keywords = [f"dynamo={is_dynamo}"]
        if self.opset:
            keywords.append(f"opset_version={self.opset}")
        if not self.optimize:
            keywords.append("optimize=False" if is_dynamo else "do_constant_folding=False")
        return ", ".join(keywords)
