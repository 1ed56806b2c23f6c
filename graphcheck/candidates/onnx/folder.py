"""A model in several files, as optimum and onnxruntime-genai write it."""

from __future__ import annotations

import json
import re
from pathlib import Path

from graphcheck.errors import InputError, first_line
from graphcheck.interface.deployment import Deployment

_GENAI = "genai_config.json"

_ENCODER = "encoder_model"
# The files for the prompt and for the later steps, best first.
_DECODERS = (
    ("decoder_model_merged", "decoder_model_merged"),
    ("decoder_model", "decoder_with_past_model"),
    ("decoder_model", "decoder_model"),
    ("model", "model"),
)
_ROLE = re.compile(r"(encoder_model|decoder_model_merged|decoder_with_past_model|decoder_model|model)(.*)")
_LISTED = 8


def files_of(path: Path) -> Deployment[Path]:
    """Give the graphs of a folder their roles. A file has them all but the encoder's."""
    if not path.is_dir():
        return Deployment.whole(path)
    graphs = _graphs(path) or _graphs(path / "onnx")
    chosen = _by_genai(path / _GENAI) if (path / _GENAI).is_file() else _by_names(path, graphs)
    return Deployment(*chosen, tuple(graph.name for graph in graphs if graph not in chosen))


def _graphs(folder: Path) -> list[Path]:
    return sorted(folder.glob("*.[oO][nN][nN][xX]"))


def _by_genai(config: Path) -> tuple[Path | None, Path, Path]:
    try:
        model = json.loads(config.read_bytes())["model"]
        decoder = config.parent / Path(model["decoder"]["filename"]).name
        encoder = config.parent / Path(model["encoder"]["filename"]).name if "encoder" in model else None
    except (ValueError, KeyError, TypeError, OSError) as error:
        cause = f"{config} does not name a decoder's file: {first_line(error)}"
        raise InputError(cause, "name the file itself with --onnx.") from error
    return encoder, decoder, decoder


def _by_names(folder: Path, graphs: list[Path]) -> tuple[Path | None, Path, Path]:
    variants: dict[str, dict[str, Path]] = {}
    for graph in graphs:
        if named := _ROLE.fullmatch(graph.stem.lower()):
            variants.setdefault(named[2], {})[named[1]] = graph
    if len(graphs) == 1:
        return None, graphs[0], graphs[0]
    # A published folder has each file again for each precision; where a role has only one, that is meant.
    roles = [role for files in variants.values() for role in files]
    only = {
        role: path for files in variants.values() for role, path in files.items() if roles.count(role) < 2
    }
    files = only | variants.get("", {})
    for prompt, step in _DECODERS:
        if (
            (first := files.get(prompt))
            and (later := files.get(step))
            and (_ENCODER in files or _ENCODER not in roles)
        ):
            return files.get(_ENCODER), first, later
    listed = ", ".join(graph.name for graph in graphs[:_LISTED]) + ", ..." * (len(graphs) > _LISTED)
    raise InputError(
        f"{folder} holds {listed}, and their names do not say which make the model."
        if graphs
        else f"{folder} holds no ONNX file.",
        "name one file with --onnx, and with --module the submodule that it holds; or copy those that belong "
        "together to a folder of their own, as encoder_model.onnx and decoder_model_merged.onnx.",
    )
