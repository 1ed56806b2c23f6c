"""Opens ONNX graphs on the providers that the options name."""

from __future__ import annotations

import dataclasses
import functools
from pathlib import Path
from typing import TYPE_CHECKING

from graphcheck import disk
from graphcheck.candidates.kind import Kind, SecondRun, Setting
from graphcheck.errors import InputError, ProviderError
from graphcheck.loading import specs
from graphcheck.options import Options
from graphcheck.runtime import head_start, providers
from graphcheck.runtime.client import Worker, Workers

if TYPE_CHECKING:
    from graphcheck.candidates.onnx.candidate import OnnxCandidate, Source
    from graphcheck.candidates.onnx.export import Exported
    from graphcheck.check.totals.logbook import Logbook
    from graphcheck.explain.explainer import Explainer
    from graphcheck.interface.deployment import Deployment


def workers_for(options: Options, workers: Workers) -> list[Worker]:
    """Return a worker for each provider that the options name, without waiting for it to load."""
    named = [providers.named_by(options, name) for name in options.ep]
    return [workers.get(provider) for provider in dict.fromkeys(named)]


def _without_unread_parts(sources: Deployment[Source]) -> Deployment[Source]:
    """Return a deployment whose decoder takes tokens, without the files that would make embeddings for it."""
    if "inputs_embeds" in sources.prompt.interface.input_names:
        return sources
    unread = [source.graph.path.name for source in (sources.vision, sources.embedding) if source]
    return dataclasses.replace(sources, vision=None, embedding=None, others=(*sources.others, *unread))


class OnnxKind(Kind):
    """A file that is given, the file that stands in for the model, or else the model's export."""

    def __init__(self, options: Options, workers: Workers) -> None:
        super().__init__(options, workers)
        self._chosen = workers_for(options, workers)
        self.exported: Exported | None = None  # a caller that has exported the model already puts it here

    def look_ahead(self) -> None:
        from graphcheck.candidates.onnx import folder

        options, (worker, *others) = self.options, self._chosen
        # Another provider's device and its sizes are not known to be right yet.
        if (
            options.onnx is None
            or specs.on_hub(options.onnx)
            or others
            or worker.provider.name != providers.CPU
        ):
            return
        files = folder.files_of(Path(options.onnx))
        if len(files.parts) == 1:
            head_start.begin(worker, head_start.Loading(files.step, options.opt_level, options.threads))

    def open(self, setting: Setting) -> dict[str, Deployment[OnnxCandidate]]:
        if len(self._chosen) == 1:
            self._chosen[0].check()  # before the export, which is slow
        self._require_room(setting)
        sources = self._sources(setting)

        def on(worker: Worker) -> Deployment[OnnxCandidate]:
            return sources.map(lambda source: source.on(worker, setting.options, setting.scratch))

        return {worker.provider.name: on(worker) for worker in self._chosen}

    def _require_room(self, setting: Setting) -> None:
        """Raise if the temporary folder cannot take the export and the tensors of one sample."""
        reference = setting.reference
        export_bytes = 0
        if not self.exported and setting.options.onnx is None and not reference.graph:
            weights = reference.subject.module.parameters()
            export_bytes = sum(weight.numel() * weight.element_size() for weight in weights)
        if disk.free_bytes() < export_bytes + disk.budget():  # only then is it worth a run to know more
            disk.require(export_bytes + min(disk.budget(), sum(reference.cases[0].sizes)))

    def _sources(self, setting: Setting) -> Deployment[Source]:
        from graphcheck.candidates.onnx import folder
        from graphcheck.candidates.onnx.candidate import Source
        from graphcheck.interface.deployment import Deployment
        from graphcheck.loading import hub_files, samples

        reference, options, scratch = setting.reference, setting.options, setting.scratch
        if self.exported:
            return Deployment.whole(Source.of_export(self.exported, scratch))
        if options.onnx is not None:
            path = hub_files.local(options.onnx, functools.partial(samples.note, reference.subject))
            files = folder.files_of(path)
            names = folder.names_in_reports(files)
            sources = files.map(lambda file: Source.of_file(file, scratch, names[file]))
            sources = dataclasses.replace(_without_unread_parts(sources), name=str(options.onnx))
        elif reference.graph:
            sources = Deployment.whole(Source(reference.graph))
        else:
            from graphcheck.candidates.onnx.export import export

            tape = reference.cases[0].tape
            exported = export(
                reference.subject, options, scratch / "export", trace=tape.digest() if options.cache else ""
            )
            return Deployment.whole(Source.of_export(exported, scratch))

        if options.exporter or options.opset:
            raise InputError(
                "--exporter and --opset steer an export, and a file was given.", "leave them out."
            )
        if options.save is not None:
            raise InputError(
                "--save keeps an export, and the MODEL is an ONNX file already.", "leave it out."
            )
        return sources

    def converted_file(self, deployment: Deployment[OnnxCandidate]) -> Path:
        exported = deployment.step.source.exported
        assert exported
        return exported.path

    def explainer(self, setting: Setting, *, searches: bool) -> Explainer:
        from graphcheck.candidates.onnx.stages import OnnxExplainer

        return OnnxExplainer(setting, searches=searches)

    def second_run(
        self, setting: Setting, deployment: Deployment[OnnxCandidate], log: Logbook
    ) -> SecondRun | None:
        from graphcheck.candidates.onnx import second_run

        return second_run.needed(setting, deployment, passes=not log.is_faulty)

    def located(self, error: ProviderError, deployment: Deployment[OnnxCandidate]) -> ProviderError:
        from graphcheck.candidates.onnx import refused_node

        for part in deployment.parts:
            error = refused_node.located(error, part.loaded)
        return error
