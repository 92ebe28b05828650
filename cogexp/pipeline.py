"""The chain of stages:

    records -> tokens -> trained model -> F16 GGUF -> quantized GGUF -> replies -> scores

Each costly stage goes through the store, so whatever was made before is reused. `result` is
filled in on the way, so that it holds all that was reached if a later stage fails.
"""

from dataclasses import dataclass, field
from pathlib import Path

from cogexp.config.experiment import Config
from cogexp.data.examples import Data
from cogexp.data.prepare import prepare, training_texts
from cogexp.evaluate.stage import check_scoring
from cogexp.loggers import Logger
from cogexp.models.build import Blueprint, plan_model
from cogexp.models.origin import origin_of
from cogexp.results import ExampleResult, RunResult
from cogexp.shipping import Shipping
from cogexp.store import Store
from cogexp.training.stage import train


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
        cfg, store, result = self.cfg, self.store, self.result
        check_scoring(cfg.gguf_eval)
        blueprint, data = read_inputs(cfg, store)
        result.origin = origin_of(blueprint, cfg.data, is_chat=data.train.answers is not None)
        shipping = Shipping(cfg, blueprint, data, store, self.folder, result, self.examples)
        model, result.train = train(
            cfg, blueprint, data, store, self.folder, self.logger, before=shipping.check_exportable
        )
        if not cfg.gguf_eval.enabled:
            return
        reference = shipping.ship_reference(model)
        if result.train.steps:
            shipping.score_untrained()
        if result.train.steps and cfg.model.lora_rank:
            shipping.ship_adapter(reference)
        for level in cfg.gguf_eval.levels:
            shipping.ship_level(level, reference, model)
        shipping.finish()
