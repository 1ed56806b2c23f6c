"""Prepares a process that will export many models."""

from __future__ import annotations

import torch

from graphcheck import disk
from graphcheck.candidates.onnx.export import footprint
from graphcheck.candidates.onnx.export.exporting import export
from graphcheck.candidates.onnx.export.patches import exporter_tables_kept
from graphcheck.loading.subject import Sample, Subject
from graphcheck.options import Options


def export_once() -> None:
    """Fill the tables of `exporter_tables_kept`, and import what the exporter imports only on first use."""
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.ReLU()).eval().requires_grad_(False)
    samples = [Sample((torch.zeros(batch, 2),)) for batch in (2, 3)]  # two sizes make the axis dynamic
    subject = Subject("warm-up", samples, model)
    with disk.scratch_folder() as folder, exporter_tables_kept():
        export(subject, Options(), folder)
    footprint.prepare()
