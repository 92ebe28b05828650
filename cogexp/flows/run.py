"""One run, from its config to its pick: the flow that suits it, and then its conclusion."""

import time
from dataclasses import replace

from cogexp.core.config.experiment import Config
from cogexp.core.errors import CogexpError
from cogexp.core.results import write_examples
from cogexp.core.store import Store
from cogexp.flows.bench import Bench, read_inputs
from cogexp.flows.run_folder import RunFolder
from cogexp.flows.search import run_search
from cogexp.flows.standard import run_standard
from cogexp.flows.task_search import run_task_search
from cogexp.making.teacher import teacher_of


def run_flow(cfg: Config, store: Store, folder: RunFolder) -> str:
    """Gives the closing words. A run that fails still gets its result and its report."""
    result = folder.result
    try:
        _make_and_score(cfg, store, folder)
    except CogexpError as error:
        result.status, result.error = "failed", str(error)
        # A metric that turned out not to exist must not cost the report.
        known = {name for quant in result.quants for name in quant.scores}
        folder.conclude(cfg.pick if cfg.pick.metric in known else replace(cfg.pick, metric="auto"))
        raise
    except KeyboardInterrupt:
        write_examples(folder.path, folder.examples)  # so that what was scored can be compared
        raise
    return folder.conclude(cfg.pick)


def _make_and_score(cfg: Config, store: Store, folder: RunFolder) -> None:
    started = time.monotonic()
    if run_task_search(cfg, store, folder, started):
        return
    teacher = teacher_of(cfg, store, folder.path)
    bench = Bench(read_inputs(cfg, store, teacher=teacher), teacher)
    bench.describe(folder.result)
    if cfg.shrink.search:
        is_cut = bench.cfg.trainer.max_steps != cfg.trainer.max_steps
        folder.result.out_of_time = is_cut or bench.cfg.shrink != cfg.shrink
        run_search(bench, folder, started)
    else:
        run_standard(bench, folder)
