"""A run's folder and its result, which grow as a flow goes, so that a failure loses nothing."""

from dataclasses import dataclass, field, replace
from pathlib import Path

from cogexp.core.config.shipping import PickConfig
from cogexp.core.files import share, write_text
from cogexp.core.loggers import Logger
from cogexp.core.results import ExampleResult, QuantResult, RunResult, write_examples, write_result
from cogexp.core.runs import Run, load_run
from cogexp.core.store import remove
from cogexp.flows.comparing import compare
from cogexp.making.candidate import Candidate
from cogexp.making.export.stage import write_modelfile
from cogexp.report.dashboard import log_run
from cogexp.report.summary import write_run_report
from cogexp.runtime.asking import Replying

MODEL, FULL_MODEL, FILES = "model", "full_model", "gguf"


@dataclass
class RunFolder:
    path: Path
    logger: Logger
    result: RunResult
    examples: list[ExampleResult] = field(default_factory=list)

    @property
    def run(self) -> Run:
        """What has been scored so far, with the config that Hydra saved."""
        return replace(load_run(self.path.absolute()), result=self.result, examples=self.examples)

    def add(self, quant: QuantResult, lines: list[ExampleResult]) -> None:
        self.result.quants.append(quant)
        self.examples += lines

    def keep(
        self, candidate: Candidate, quant: QuantResult, grammar: str | None, prefix: str = ""
    ) -> None:
        """Put a file that `quant` describes into the folder, with what serving it takes."""
        file = candidate.file
        target = self.path / FILES / (prefix + file.path.name)
        for path in (file.path, *file.companions):
            share(path, target.with_name(prefix + path.name))
        data = candidate.data
        longest = max(part.max_tokens for part in (data.train, data.eval, data.test) if part)
        context = longest + Replying.max_tokens
        write_modelfile(target, data.tokenizer, target.with_suffix(".Modelfile"), context)
        if grammar:
            write_text(target.with_suffix(".gbnf"), grammar)
        quant.path = target.relative_to(self.path).as_posix()

    def keep_model(self, model: Path, full: Path) -> None:
        """In place of the model that training left here."""
        remove(self.path / MODEL)
        share(model, self.path / MODEL)
        if model != full:
            share(full, self.path / FULL_MODEL)

    def conclude(self, cfg: PickConfig) -> str:
        """Make the pick and store it, for everything else to read. Gives the closing words."""
        write_examples(self.path, self.examples)
        comparison = compare([self.run], cfg)
        pick = next((ranking.stored_pick for ranking, _ in comparison.picks), None)
        self.result.pick = pick if pick and pick.path else None  # a search that failed kept none
        write_result(self.path, self.result)
        log_run(self.logger, self.path)
        return write_run_report(comparison)
