"""The chain of stages:

    records -> tokens -> trained model -> F16 GGUF -> quantized GGUF -> scores

Each costly stage goes through the store, so whatever was made before is reused. `result` is
filled in on the way, so that it holds all that was reached if a later stage fails.
"""

from copy import copy
from dataclasses import dataclass, field, replace
from pathlib import Path

from cogexp import console
from cogexp.config.experiment import Config
from cogexp.config.scoring import ScoringConfig
from cogexp.data.examples import Data, Split
from cogexp.data.prepare import prepare, prepare_file, training_texts
from cogexp.doctor.examine import collapsed, explain_collapse
from cogexp.evaluate.stage import check_scoring, check_text_length, score, scoring_key
from cogexp.export.stage import check_exportable, export, write_modelfile
from cogexp.files import share
from cogexp.llama.files import GgufFile
from cogexp.loggers import Logger
from cogexp.models.build import Blueprint, plan_model
from cogexp.quantize.calibration import without_held_out
from cogexp.quantize.stage import check_size, check_tunable, quantize
from cogexp.results import UNTRAINED, ExampleResult, QuantResult, RunResult
from cogexp.store import Store
from cogexp.training.stage import SavedModel, train, untrained

_BEFORE = "the untrained model"


def read_inputs(cfg: Config, store: Store) -> tuple[Blueprint, Data]:
    blueprint = plan_model(cfg.model, cfg.seed, lambda: training_texts(cfg.data, store), store)
    return blueprint, prepare(cfg.data, blueprint.tokenizer, store, blueprint.longest_input())


@dataclass
class Pipeline:
    cfg: Config
    store: Store
    folder: Path
    logger: Logger
    result: RunResult
    examples: list[ExampleResult] = field(default_factory=list)

    def run(self) -> None:
        cfg, gguf, store, result = self.cfg, self.cfg.gguf_eval, self.store, self.result
        check_scoring(gguf)
        self.blueprint, self.data = blueprint, data = read_inputs(cfg, store)
        result.eval_data = scoring_key(data.eval, gguf)
        calibration = self._calibration()
        if gguf.enabled and "tuned" in gguf.methods:
            check_tunable(blueprint.transformers_config())
        if gguf.enabled and gguf.text:
            check_text_length(gguf, blueprint.tokenizer, blueprint.longest_input())

        model, result.train = train(
            cfg, blueprint, data, store, self.folder, self.logger, before=self._check_exportable
        )
        if not gguf.enabled:
            return

        reference = export(model.folder, model.key, gguf, store, witness=model.witness)
        result.reference = reference.level
        self._ship(reference, reference)
        if result.train.steps:
            self._score_untrained()
        for level in gguf.levels:
            self._ship_level(level, reference, model, calibration)
        self._explain_collapses()

    def _calibration(self) -> Split:
        gguf, data = self.cfg.gguf_eval, self.data
        if not (gguf.enabled and gguf.calibration):
            return data.train
        if not gguf.calibrates:
            console.say(
                "gguf_eval.calibration is only read with gguf_eval.method=imatrix or tuned."
            )
            return data.train
        tokenizer = copy(self.blueprint.tokenizer)  # these rows must not amend the model's template
        own = prepare_file(gguf.calibration, self.cfg.data, tokenizer, self.store)
        return without_held_out(own, [data.eval, data.test])

    def _check_exportable(self) -> None:
        if self.cfg.gguf_eval.enabled:
            config, tokenizer = self.blueprint.transformers_config(), self.blueprint.tokenizer
            check_exportable(config, tokenizer, self.cfg.gguf_eval)
            if self.cfg.gguf_eval.target_mb and self.cfg.trainer.max_steps != 0:
                check_size(self._export_untrained(), self.cfg.gguf_eval.target_mb)

    def _ship_level(
        self, level: str, reference: GgufFile, model: SavedModel, calibration: Split
    ) -> None:
        def made(method: str) -> GgufFile:
            cfg, device = replace(self.cfg.gguf_eval, method=method), self.cfg.trainer.device
            return quantize(reference, model.folder, level, cfg, calibration, self.store, device)

        quant = self._ship(made(self.cfg.gguf_eval.method), reference)
        if level == self.cfg.gguf_eval.sized_level:
            quant.fallback_tensors = 0  # every type was chosen
        elif quant.method == "tuned":
            rival, _ = self._score(made("imatrix"), reference, f"{level} with an imatrix")
            quant.imatrix_kld = rival.kld

    def _ship(self, file: GgufFile, reference: GgufFile) -> QuantResult:
        """Put a file in the run folder, and score it."""
        target = self.folder / "gguf" / file.path.name
        for path in (file.path, *file.companions):
            share(path, target.with_name(path.name))
        modelfile = target.with_suffix(".Modelfile")
        write_modelfile(target, self.blueprint.tokenizer, modelfile, self.cfg.data.template_kwargs)
        quant, examples = self._score(file, reference)
        quant.path = target.relative_to(self.folder).as_posix()
        self.result.quants.append(quant)
        self.examples += examples
        return quant

    def _export_untrained(self) -> GgufFile:
        model, cfg = untrained(self.blueprint, self.store), self.cfg.gguf_eval
        return export(model.folder, model.key, cfg, self.store, self.blueprint.tokenizer, _BEFORE)

    def _score_untrained(self) -> None:
        file = self._export_untrained()
        quant, examples = self._score(file, file, _BEFORE)
        self.result.untrained = quant.quality()
        self.examples += [replace(example, level=UNTRAINED) for example in examples]

    def _score(
        self, file: GgufFile, reference: GgufFile, label: str | None = None
    ) -> tuple[QuantResult, list[ExampleResult]]:
        def on(split: Split, cfg: ScoringConfig) -> tuple[QuantResult, list[ExampleResult]]:
            tokenizer, kwargs = self.blueprint.tokenizer, self.cfg.data.template_kwargs
            return score(file, reference, split, tokenizer, kwargs, cfg, self.store, label)

        cfg = self.cfg.gguf_eval
        quant, examples = on(self.data.eval, replace(cfg, text=None) if label else cfg)
        if self.data.test is not None:
            on_test, more = on(self.data.test, replace(cfg, text=None, tools=None, mcp=None))
            quant.test = on_test.quality()
            examples += [replace(example, split="test") for example in more]
        return quant, examples

    def _explain_collapses(self) -> None:
        quants, threads = self.result.quants, self.cfg.gguf_eval.threads
        for quant in quants[1:]:
            if collapsed(quant, quants[0]):
                files = self.folder / quant.path, self.folder / quants[0].path
                quant.findings = explain_collapse(*files, quant, quants, threads)
