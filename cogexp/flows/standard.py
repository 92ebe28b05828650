"""The chain of stages:

    records -> tokens -> trained model -> [shrunk model] -> F16 GGUF -> quantized GGUF
            -> replies -> scores

Each costly stage goes through the store, so whatever was made before is reused. `result` is
filled in on the way, so that it holds all that was reached if a later stage fails.
"""

import time
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from cogexp.core import console
from cogexp.core.config.experiment import Config
from cogexp.core.loggers import Logger
from cogexp.core.results import ExampleResult, RunResult
from cogexp.core.store import Store
from cogexp.data.prepare import Needs, prepare, training_texts
from cogexp.flows.examiner import check_scoring
from cogexp.flows.search import Search, check_search, ship_shrunk
from cogexp.flows.shipping import Shipping
from cogexp.making.prune.budget import planned
from cogexp.making.prune.stage import Shrinker
from cogexp.making.teacher import Teacher
from cogexp.models.build import origin_of, plan_model
from cogexp.training.inputs import Inputs
from cogexp.training.stage import train


def read_inputs(cfg: Config, store: Store) -> Inputs:
    teacher = Teacher(cfg, store) if cfg.objective.name == "distill" else None
    if cfg.objective.teacher and not teacher:
        console.warn("objective.teacher is read only with objective=distill.")
    needs = teacher.needs(None) if teacher else Needs(pairs=cfg.objective.name == "dpo")
    texts = partial(training_texts, cfg.data, store, needs)
    blueprint = plan_model(cfg.model, cfg.seed, texts, store)
    tokenizer = blueprint.tokenizer
    needs = teacher.needs(tokenizer) if teacher else needs
    needs = replace(needs, validation=cfg.shrink.search)
    data = prepare(cfg.data, tokenizer, store, blueprint.longest_input(), needs)
    teaching = teacher.for_log_probs(data.tokenizer, data) if teacher else None
    inputs = Inputs(cfg, replace(blueprint, tokenizer=data.tokenizer), data, store, teaching)
    return planned(inputs) if cfg.shrink.search else inputs


@dataclass
class Pipeline:
    cfg: Config
    store: Store
    folder: Path
    logger: Logger
    result: RunResult
    examples: list[ExampleResult] = field(default_factory=list)

    def run(self) -> None:
        store, result, started = self.store, self.result, time.monotonic()
        check_scoring(self.cfg.gguf_eval)
        inputs = read_inputs(self.cfg, store)
        cfg, blueprint, data = inputs.cfg, inputs.blueprint, inputs.data
        result.origin = origin_of(blueprint, cfg.data, is_chat=data.train.answers is not None)
        shipping = Shipping(cfg, blueprint, data, store, self.folder, result, self.examples)
        result.task.columns = data.columns
        if cfg.shrink.search:
            check_search(cfg, shipping)
            result.out_of_time = cfg.shrink.effort < self.cfg.shrink.effort
        shrinker = Shrinker(inputs) if cfg.shrink.is_wanted else None
        model, result.train = train(inputs, self.folder, self.logger, shipping.check_exportable)
        if shrinker and cfg.shrink.search:
            Search(shrinker, shipping, model, started).run()
        elif shrinker:
            ship_shrunk(shrinker, shipping, model)
        elif cfg.gguf_eval.enabled:
            shipping.ship(model)
