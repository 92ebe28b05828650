"""A file that might ship, and how one is made from a trained model."""

from dataclasses import dataclass, replace
from pathlib import Path

from cogexp.core import console
from cogexp.core.errors import ExportError, LlamaError
from cogexp.data.examples import Data, Split
from cogexp.data.prepare import prepare_file
from cogexp.making.export.adapter import ADAPTER_FILE, BASE_FILE, export_adapter
from cogexp.making.export.stage import check_exportable, export
from cogexp.making.quantize.calibration import without_held_out
from cogexp.making.quantize.stage import check_size, quantize, within_reach
from cogexp.models.families import family_of
from cogexp.runtime.llama.files import GgufFile
from cogexp.training.inputs import Inputs
from cogexp.training.stage import SavedModel, untrained

UNTRAINED_MODEL = "the untrained model"


@dataclass(frozen=True)
class Candidate:
    model: SavedModel
    data: Data  # the task's rows in this model's tokens, with its tokenizer
    file: GgufFile
    reference: GgufFile  # the same model unquantized, which may be `file` itself
    shape: str | None = None  # of a shrunk model


class Maker:
    """Made before training, so that a level that cannot be had is refused at once."""

    def __init__(self, inputs: Inputs) -> None:
        self._inputs, self._store, self.cfg = inputs, inputs.store, inputs.cfg.gguf_eval
        self._calibrations: dict[str, Split] = {}
        if self.cfg.enabled:
            self._calibration(inputs.data)
            if (config := inputs.blueprint.transformers_config()) is not None:
                self.cfg = within_reach(self.cfg, config)

    def check_exportable(self) -> None:
        """What export would refuse, whatever the weights become."""
        if not self.cfg.enabled:
            return
        blueprint = self._inputs.blueprint
        is_sure = check_exportable(blueprint.transformers_config(), blueprint.tokenizer, self.cfg)
        if self._inputs.cfg.trainer.max_steps != 0 and (self.cfg.target_mb or not is_sure):
            file = self.untrained().file
            if self.cfg.target_mb:
                check_size(file, self.cfg.target_mb)

    def untrained(self) -> Candidate:
        model, data = untrained(self._inputs.blueprint, self._store), self._inputs.data
        file = export(
            model.folder, model.key, self.cfg, self._store, data.tokenizer, UNTRAINED_MODEL
        )
        return Candidate(model, data, file, file)

    def exported(
        self, model: SavedModel, data: Data, shape: str | None = None, label: str = ""
    ) -> Candidate:
        file = export(model.folder, model.key, self.cfg, self._store, None, label, model.witness)
        return Candidate(model, data, file, file, shape)

    def quantized(self, candidate: Candidate, level: str, method: str | None = None) -> Candidate:
        cfg = self._inputs.cfg
        file = quantize(
            candidate.reference,
            candidate.model.folder,
            level,
            replace(self.cfg, method=method or self.cfg.method),
            self._calibration(candidate.data),
            self._store,
            cfg.trainer,
            cfg.precision.name,
            one_task=candidate.shape is not None,
        )
        return replace(candidate, file=file)

    def adapter_files(self, adapter: Path, merged: Candidate) -> dict[str, Path]:
        """By name: the adapter, and its base with the template that it was trained on."""
        base = self.untrained()
        try:
            path = export_adapter(
                adapter, base.model.folder, base.file, merged.file, self.cfg, self._store
            )
        except (ExportError, LlamaError) as error:
            if family_of(self._inputs.blueprint.transformers_config()):
                raise
            console.warn(f"llama.cpp cannot take this adapter, so it ships only merged. {error}")
            return {}
        return {ADAPTER_FILE: path, BASE_FILE: base.file.path} if path else {}

    def _calibration(self, data: Data) -> Split:
        if not (self.cfg.calibration and self.cfg.calibrates):
            return data.train
        if data.train.key not in self._calibrations:
            reading = self._inputs.cfg.data
            _, own = prepare_file(self.cfg.calibration, reading, data.tokenizer, self._store)
            self._calibrations[data.train.key] = without_held_out(own, [data.eval, data.test])
        return self._calibrations[data.train.key]
