"""Finds the files of a model in a folder, as optimum, transformers.js and onnxruntime-genai lay it out."""

from __future__ import annotations

import dataclasses
import json
import re
from pathlib import Path
from typing import NamedTuple

from graphcheck.errors import InputError, first_line
from graphcheck.interface.deployment import Deployment


class _Decoder(NamedTuple):
    """The roles of the files that make a decoder."""

    prompt: str
    step: str  # for each later token


_GENAI_CONFIG = "genai_config.json"
_ENCODER, _VISION, _EMBEDDING = "encoder_model", "vision_encoder", "embed_tokens"
_DECODERS = (  # the best first
    _Decoder(prompt="decoder_model_merged", step="decoder_model_merged"),
    _Decoder(prompt="decoder_model", step="decoder_with_past_model"),
    _Decoder(prompt="decoder_model", step="decoder_model"),
    _Decoder(prompt="model", step="model"),
)
# A file's name is its role and a suffix, which as a rule names a precision.
_FILE_NAME = re.compile(
    rf"(?P<role>{_ENCODER}|{_VISION}|{_EMBEDDING}"
    r"|decoder_model_merged|decoder_with_past_model|decoder_model|model)(?P<suffix>.*)"
)
_MOST_LISTED = 8  # of a folder's files, in an error; a published one has dozens


def files_of(path: Path) -> Deployment[Path]:
    """Return the graphs of a folder in their roles. A lone file has them all but the encoder's."""
    if not path.is_dir():
        return Deployment.whole(path)
    graphs = _graphs_in(path) or _graphs_in(path / "onnx")
    if (path / _GENAI_CONFIG).is_file():
        deployment = _by_genai_config(path / _GENAI_CONFIG)
    else:
        deployment = _by_file_names(path, graphs)
    others = tuple(graph.name for graph in graphs if graph not in deployment.parts)
    return dataclasses.replace(deployment, others=others)


def names_in_reports(files: Deployment[Path]) -> dict[Path, str]:
    """Return each file's name; with that of its folder, where two have the same."""
    names = [path.name for path in files.parts]
    is_ambiguous = len(set(names)) < len(names)
    return {path: f"{path.parent.name}/{path.name}" if is_ambiguous else path.name for path in files.parts}


def _graphs_in(folder: Path) -> list[Path]:
    return sorted(folder.glob("*.[oO][nN][nN][xX]"))


def _by_genai_config(config: Path) -> Deployment[Path]:
    """Return the files that onnxruntime-genai's configuration names, which must lie in its folder."""
    try:
        model = json.loads(config.read_bytes())["model"]
        decoder = _within(config.parent, model["decoder"]["filename"])
        files = {}
        for role in ("encoder", "vision", "embedding"):
            if role in model and model[role].get("filename"):
                files[role] = _within(config.parent, model[role]["filename"])
    except (ValueError, KeyError, TypeError, AttributeError, OSError) as error:
        cause = f"{config} does not name a decoder's file: {first_line(error)}"
        raise InputError(cause, "name the file itself with --onnx.") from error
    return Deployment(
        files.get("encoder"), decoder, decoder, vision=files.get("vision"), embedding=files.get("embedding")
    )


def _within(folder: Path, filename: str) -> Path:
    """Return a file of a folder or of one below it. Of a path that leads elsewhere, the name is taken."""
    path = Path(filename.replace("\\", "/"))
    stays_inside = not path.is_absolute() and ".." not in path.parts
    return folder / path if stays_inside and (folder / path).is_file() else folder / path.name


def _by_file_names(folder: Path, graphs: list[Path]) -> Deployment[Path]:
    """Return the files that have optimum's names, or a folder's only one."""
    if len(graphs) == 1:
        return Deployment.whole(graphs[0])

    variants = _variants_by_role(graphs)
    files = _meant_files(variants)
    unclear = (variants.keys() - files.keys()).intersection((_ENCODER, _VISION, _EMBEDDING))
    if not unclear:
        for decoder in _DECODERS:
            if decoder.prompt in files and decoder.step in files:
                return Deployment(
                    files.get(_ENCODER),
                    files[decoder.prompt],
                    files[decoder.step],
                    vision=files.get(_VISION),
                    embedding=files.get(_EMBEDDING),
                )
    raise _no_model_in(folder, graphs)


def _variants_by_role(graphs: list[Path]) -> dict[str, dict[str, Path]]:
    """Return each role's files by their suffix. A published folder has one for each precision."""
    variants: dict[str, dict[str, Path]] = {}
    for graph in graphs:
        match = _FILE_NAME.fullmatch(graph.stem.lower())
        if match:
            variants.setdefault(match["role"], {})[match["suffix"]] = graph
    return variants


def _meant_files(variants: dict[str, dict[str, Path]]) -> dict[str, Path]:
    """Return each role's file without a suffix, or else its only one. A role with neither is left out."""
    files = {}
    for role, by_suffix in variants.items():
        if "" in by_suffix:
            files[role] = by_suffix[""]
        elif len(by_suffix) == 1:
            (files[role],) = by_suffix.values()
    return files


def _no_model_in(folder: Path, graphs: list[Path]) -> InputError:
    advice = (
        "name one file with --onnx, and with --module the submodule that it holds; or copy those that belong "
        "together to a folder of their own, as encoder_model.onnx and decoder_model_merged.onnx."
    )
    if not graphs:
        return InputError(f"{folder} holds no ONNX file.", advice)
    names = [graph.name for graph in graphs[:_MOST_LISTED]]
    if len(graphs) > _MOST_LISTED:
        names.append("...")
    listed = ", ".join(names)
    return InputError(f"{folder} holds {listed}, and their names do not say which make the model.", advice)
