"""The standard flow: train, shrink if asked, export, quantize to each level, and score each file.

Each costly stage goes through the store, so whatever was made before is reused.
"""

from dataclasses import replace

from cogexp.core.files import share
from cogexp.core.results import UNTRAINED
from cogexp.doctor.examine import collapsed, explain_collapse
from cogexp.flows.bench import Bench
from cogexp.flows.run_folder import FILES, RunFolder
from cogexp.making.candidate import UNTRAINED_MODEL, Candidate
from cogexp.making.prune.stage import Shrinker
from cogexp.training.stage import train


def run_standard(bench: Bench, folder: RunFolder) -> None:
    cfg, maker, result = bench.cfg, bench.maker, folder.result
    shrinker = Shrinker(bench.inputs) if cfg.shrink.is_wanted else None
    full, result.train = train(bench.inputs, folder.path, folder.logger, maker.check_exportable)
    model, data, shape = full, bench.inputs.data, None
    if shrinker:
        model, data = shrinker.shrunk(full, shrinker.cuts_asked_for), shrinker.data
        shape, result.eval_data = str(shrinker.target), bench.key_of_losses(data)
        folder.keep_model(model.folder, full.folder)
    if not cfg.gguf_eval.enabled:
        return
    reference = maker.exported(model, data, shape)
    result.reference = reference.file.level
    _ship(bench, folder, reference)
    if shrinker:
        whole = maker.exported(full, bench.inputs.data, label="the full model")
        result.full, _ = bench.score(whole, "the full model", unseen=False)
    elif cfg.trainer.max_steps != 0:
        _add_the_untrained_model(bench, folder, reference)
    result.teacher = bench.score_teacher()
    for level in maker.cfg.levels:
        _ship(bench, folder, maker.quantized(reference, level))
    bench.check_scorers()
    _diagnose_collapses(folder, cfg.gguf_eval.threads)


def _ship(bench: Bench, folder: RunFolder, candidate: Candidate) -> None:
    quant, lines = bench.score(candidate)
    folder.add(quant, lines)
    folder.keep(candidate, quant, bench.grammar(candidate))
    if quant.level == bench.cfg.gguf_eval.sized_level:
        quant.fallback_tensors = 0  # every type was chosen
    elif quant.method in ("tuned", "trained") and candidate.shape is None:
        rival = bench.maker.quantized(candidate, quant.level, "imatrix")
        quant.imatrix_kld = bench.score(rival, unseen=False)[0].kld


def _add_the_untrained_model(bench: Bench, folder: RunFolder, trained: Candidate) -> None:
    """Its scores are the bar to beat. Under LoRA it ships too, as the adapter's base."""
    quant, lines = bench.score(bench.maker.untrained(), UNTRAINED_MODEL)
    folder.result.untrained = quant.quality()
    folder.examples += [replace(line, level=UNTRAINED) for line in lines]
    if bench.cfg.model.lora_rank:
        for name, path in bench.maker.adapter_files(folder.path / "adapter", trained).items():
            share(path, folder.path / FILES / name)


def _diagnose_collapses(folder: RunFolder, threads: int | None) -> None:
    reference, *levels = quants = folder.result.quants
    for quant in levels:
        if collapsed(quant, reference):
            files = folder.path / quant.path, folder.path / reference.path
            quant.findings = explain_collapse(*files, quant, quants, threads)
