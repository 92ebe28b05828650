"""A run's GGUF files: each is made, put into the run folder, and scored."""

from copy import copy
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Self

from cogexp.core import console
from cogexp.core.config.experiment import Config
from cogexp.core.errors import ExportError, LlamaError, ScorerError
from cogexp.core.files import share, write_text
from cogexp.core.metrics import PER_TOKEN
from cogexp.core.results import UNTRAINED, ExampleResult, QuantResult, RunResult
from cogexp.core.store import Store, fingerprint
from cogexp.data.examples import Data, Split
from cogexp.data.prepare import prepare_file
from cogexp.doctor.examine import collapsed, explain_collapse
from cogexp.flows.examiner import Examiner, check_text_length
from cogexp.making.export.adapter import ADAPTER_FILE, BASE_FILE, export_adapter
from cogexp.making.export.stage import check_exportable, export, write_modelfile
from cogexp.making.quantize.calibration import without_held_out
from cogexp.making.quantize.stage import check_size, quantize, within_reach
from cogexp.models.build import Blueprint
from cogexp.models.families import family_of
from cogexp.models.tokenizer import tokenizer_key
from cogexp.runtime.llama.files import GgufFile
from cogexp.training.stage import SavedModel, untrained

_BEFORE = "the untrained model"


@dataclass
class Shipping:
    """Made before training, so that whatever would stop it afterwards is found at once."""

    cfg: Config
    blueprint: Blueprint
    data: Data
    store: Store
    folder: Path
    result: RunResult
    examples: list[ExampleResult]
    shape: str | None = None  # of a shrunk model

    def __post_init__(self) -> None:
        gguf, blueprint = self.cfg.gguf_eval, self.blueprint
        scoring = gguf if gguf.enabled else replace(gguf, scorers=[], general=None)
        self.examiner = Examiner(self.data, blueprint.tokenizer, self.cfg.data, scoring, self.store)
        self.result.eval_data = self.examiner.key
        if not gguf.enabled:
            return
        self.result.task = self.examiner.summary
        console.say(self.examiner.task.announcement(gguf))
        self.examiner.check_metric(self.cfg.pick.metric)
        self.calibration = self._calibration()
        if (config := blueprint.transformers_config()) is not None:
            self.cfg = replace(self.cfg, gguf_eval=within_reach(gguf, config))
        if gguf.text:
            check_text_length(gguf, blueprint.tokenizer, blueprint.longest_input())

    def check_exportable(self) -> None:
        gguf = self.cfg.gguf_eval
        if gguf.enabled:
            blueprint = self.blueprint
            is_sure = check_exportable(blueprint.transformers_config(), blueprint.tokenizer, gguf)
            if self.cfg.trainer.max_steps != 0 and (gguf.target_mb or not is_sure):
                untrained = self._export_untrained()
                if gguf.target_mb:
                    check_size(untrained, gguf.target_mb)

    def ship(self, model: SavedModel) -> None:
        reference, is_trained = self.ship_reference(model), self.cfg.trainer.max_steps != 0
        if is_trained:
            self.score_untrained()
        if is_trained and self.cfg.model.lora_rank:
            self.ship_adapter(reference)
        for level in self.cfg.gguf_eval.levels:
            self.ship_level(level, reference, model)
        self.finish()

    def narrowed(self, tokenizer: Any, data: Data, shape: str) -> Self:
        """For a shrunk model, which is asked the same questions in its own tokens."""
        small = self.named(shape)
        small.blueprint, small.data = replace(self.blueprint, tokenizer=tokenizer), data
        small.examiner = Examiner(data, tokenizer, self.cfg.data, self.cfg.gguf_eval, self.store)
        small.calibration = small._calibration()
        if self.cfg.shrink.vocabulary and not small._hides_losses:
            self.result.eval_data = fingerprint([self.result.eval_data, tokenizer_key(tokenizer)])
        return small

    def named(self, shape: str) -> Self:
        other = copy(self)
        other.shape = shape
        return other

    def reference_of(self, model: SavedModel, label: str = "") -> GgufFile:
        cfg = self.cfg.gguf_eval
        return export(model.folder, model.key, cfg, self.store, None, label, model.witness)

    def quantized(
        self, level: str, method: str, reference: GgufFile, model: SavedModel
    ) -> GgufFile:
        cfg, how = (
            replace(self.cfg.gguf_eval, method=method),
            (self.cfg.trainer, self.cfg.precision.name),
        )
        return quantize(
            reference,
            model.folder,
            level,
            cfg,
            self.calibration,
            self.store,
            *how,
            self.shape is not None,
        )

    def ship_reference(self, model: SavedModel) -> GgufFile:
        file = self.reference_of(model)
        self.result.reference = file.level
        self._ship(file, file)
        return file

    def ship_candidate(self, file: GgufFile) -> QuantResult:
        """In a search, which must not see the test rows."""
        quant = self._ship(
            file, file, f"{file.level} of {self.shape or 'the full model'}" if file.method else None
        )
        quant.replies_per_s = self.examiner.replies_per_s(file)
        return quant

    def score_unseen(self, file: GgufFile, quant: QuantResult) -> None:
        self._keep(quant, self.examiner.score_unseen(file, file, file.level, quant))

    def score_full(self, model: SavedModel) -> None:
        file = self.reference_of(model, "the full model")
        self.result.full, _ = self.examiner.score(file, file, "the full model", unseen=False)

    def score_untrained(self) -> None:
        file = self._export_untrained()
        quant, examples = self.examiner.score(file, file, _BEFORE)
        self.result.untrained = quant.quality()
        self.examples += [replace(example, level=UNTRAINED) for example in examples]

    def ship_adapter(self, reference: GgufFile) -> None:
        """With the base that it belongs to, which has the template that it was trained on."""
        model, base = untrained(self.blueprint, self.store), self._export_untrained()
        try:
            path = export_adapter(
                self.folder / "adapter",
                model.folder,
                base,
                reference,
                self.cfg.gguf_eval,
                self.store,
            )
        except (ExportError, LlamaError) as error:
            if family_of(self.blueprint.transformers_config()):
                raise
            console.warn(f"llama.cpp cannot take this adapter, so it ships only merged. {error}")
            return
        if path:
            share(path, self.folder / "gguf" / ADAPTER_FILE)
            share(base.path, self.folder / "gguf" / BASE_FILE)

    def ship_level(self, level: str, reference: GgufFile, model: SavedModel) -> None:
        made = partial(self.quantized, level, reference=reference, model=model)
        quant = self._ship(made(self.cfg.gguf_eval.method), reference)
        if level == self.cfg.gguf_eval.sized_level:
            quant.fallback_tensors = 0  # every type was chosen
        elif quant.method in ("tuned", "trained") and self.shape is None:
            rival, _ = self.examiner.score(
                made("imatrix"), reference, f"{level} with an imatrix", unseen=False
            )
            quant.imatrix_kld = rival.kld

    def finish(self, with_doctor: bool = True) -> None:
        if error := self.examiner.scorer_error:
            raise ScorerError(
                f"{error} Every reply is kept, in examples.jsonl and in the store, so the same "
                "command scores them again without generating."
            ) from error
        quants, threads = self.result.quants, self.cfg.gguf_eval.threads
        for quant in quants[1:] if with_doctor else ():
            if collapsed(quant, quants[0]):
                files = self.folder / quant.path, self.folder / quants[0].path
                quant.findings = explain_collapse(*files, quant, quants, threads)

    def _ship(self, file: GgufFile, reference: GgufFile, label: str | None = None) -> QuantResult:
        is_search = self.cfg.shrink.search
        prefix = f"{self.shape}-" if self.shape and is_search else ""
        target = self.folder / "gguf" / f"{prefix}{file.path.name}"
        for path in (file.path, *file.companions):
            share(path, target.with_name(prefix + path.name))
        modelfile = target.with_suffix(".Modelfile")
        write_modelfile(target, self.blueprint.tokenizer, modelfile)
        quant, examples = self.examiner.score(file, reference, label, unseen=not is_search)
        if grammar := self.examiner.grammar:
            write_text(target.with_suffix(".gbnf"), grammar)
        quant.path, quant.shape = target.relative_to(self.folder).as_posix(), self.shape
        self.result.quants.append(quant)
        self._keep(quant, examples)
        if len(self.result.quants) == 1 and not self.examiner.scorer_error:
            self.examiner.check_metric(self.cfg.pick.metric, quant.scores)
        return quant

    def _keep(self, quant: QuantResult, examples: list[ExampleResult]) -> None:
        for line in examples:
            line.shape, line.loss = self.shape, None if self._hides_losses else line.loss
        self.examples += examples
        for part in (quant, quant.test, quant.general) if self._hides_losses else ():
            if part:
                part.eval_loss = part.eval_loss_stderr = None
            quant.perplexity = quant.perplexity_stderr = quant.text = None

    @property
    def _hides_losses(self) -> bool:
        """A softmax over fewer tokens flatters the loss. It stays where nothing else can rank."""
        has_another = bool(self.examiner.scorers) and self.cfg.pick.metric not in PER_TOKEN
        return self.cfg.shrink.vocabulary and has_another

    def _export_untrained(self) -> GgufFile:
        model, cfg = untrained(self.blueprint, self.store), self.cfg.gguf_eval
        return export(model.folder, model.key, cfg, self.store, self.blueprint.tokenizer, _BEFORE)

    def _calibration(self) -> Split:
        gguf, data = self.cfg.gguf_eval, self.data
        if not gguf.calibration:
            return data.train
        if not gguf.calibrates:
            console.say("gguf_eval.calibration is not read with gguf_eval.method=plain.")
            return data.train
        _, own = prepare_file(gguf.calibration, self.cfg.data, self.blueprint.tokenizer, self.store)
        return without_held_out(own, [data.eval, data.test])
