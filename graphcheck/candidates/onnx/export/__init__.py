"""Torch to ONNX, as the user's own `torch.onnx.export` call would do it.

`exporting` is the way in. It takes the keywords from `export_options`, and `attempts` calls the `dynamo` or
the `legacy` exporter with them. If that fails, `explaining` names the op, module and line of each of the
`failing_steps`, which `untranslated` has collected.

The `cache` reuses an export while nothing that it depends on has changed. What is known before the export is
in its `cache_key`, and what only running it shows is in its `footprint`.

The result is in `exported`. `adapting` and `patches` get a model through an exporter, `apart` exports in
another process, and `warm` prepares one for many exports. The cache tells that a model is unchanged by its
`fingerprint` (with `object_state` and `bytecode`), by `registered` code, and by the `contents` of files.
"""

from graphcheck.candidates.onnx.export.exported import Exported
from graphcheck.candidates.onnx.export.exporting import export

__all__ = ["Exported", "export"]
