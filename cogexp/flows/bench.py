"""What both flows work with: the inputs, and the means to train, make and score a candidate."""

from dataclasses import replace
from functools import partial

from cogexp.core import console
from cogexp.core.config.experiment import Config
from cogexp.core.errors import DataError, ExportError, ScorerError
from cogexp.core.metrics import PER_TOKEN
from cogexp.core.results import ExampleResult, Quality, QuantResult, RunResult
from cogexp.core.store import Store, fingerprint
from cogexp.data.examples import Data
from cogexp.data.prepare import Needs, divide, tokenized, training_texts
from cogexp.data.tokens.masking import UNLIMITED
from cogexp.evaluate.reward import ScorerReward, needs_answers, rewarding
from cogexp.flows.examiner import Examiner, check_scoring, check_text_length
from cogexp.flows.planning import planned
from cogexp.making.candidate import Candidate, Maker
from cogexp.making.teacher import Teacher, teacher_of
from cogexp.models.build import origin_of, plan_model
from cogexp.runtime.chat.keys import tokenizer_key
from cogexp.training.inputs import Inputs

Scored = tuple[QuantResult, list[ExampleResult]]


def read_inputs(
    cfg: Config, store: Store, validation: bool | None = None, teacher: Teacher | None = None
) -> Inputs:
    """`validation` asks for rows to choose by beside the test rows, as a search does."""
    check_scoring(cfg.gguf_eval)
    teacher = teacher or teacher_of(cfg, store)
    needs = teacher.needs(None) if teacher else Needs(pairs=cfg.objective.name == "dpo")
    if reward := _reward_of(cfg):
        cfg = replace(cfg, gguf_eval=rewarding(reward, cfg.gguf_eval))
        is_free = not needs_answers(reward, cfg.gguf_eval)
        if cfg.data.unlabelled and not is_free:
            raise DataError(
                f"objective.reward={reward} compares with answers, and data.unlabelled has none. "
                "Leave it out, or name a scorer of your own."
            )
        needs = Needs(text_is_prompt=is_free, rewarded=is_free)
    texts = partial(training_texts, cfg.data, store, needs)
    blueprint = plan_model(cfg.model, cfg.seed, texts, store)
    needs = teacher.needs(blueprint.tokenizer) if teacher else needs
    needs = replace(needs, validation=cfg.shrink.search if validation is None else validation)
    parts = divide(cfg.data, store, needs)
    parts = teacher.with_written_rows(parts) if teacher else parts
    data = tokenized(parts, cfg.data, blueprint.tokenizer, store, blueprint.longest_input(), needs)
    teaching = teacher.for_log_probs(data.tokenizer, data) if teacher else None
    blueprint = replace(blueprint, tokenizer=data.tokenizer)
    inputs = Inputs(cfg, blueprint, data, store, teaching)
    return planned(_rewarded(inputs, reward) if reward else inputs)


def _reward_of(cfg: Config) -> str | None:
    return cfg.objective.reward if cfg.objective.name == "grpo" else None


def _rewarded(inputs: Inputs, name: str) -> Inputs:
    cfg, data = inputs.cfg, inputs.data
    if data.train.answers is None:
        raise DataError(
            f"{cfg.data.path} has no answers, and objective.reward={name} compares with them. "
            "Add them, or name a scorer of your own."
        )
    context = min(x or UNLIMITED for x in (cfg.data.max_length, inputs.blueprint.longest_input()))
    reward = ScorerReward(name, data.train, data.tokenizer, cfg.gguf_eval, inputs.store, context)
    return replace(inputs, reward=reward)


class Scoring:
    """Made before training, so that whatever would stop the run afterwards is found at once."""

    def __init__(self, cfg: Config, data: Data, store: Store, context: int | None = None) -> None:
        self.cfg, self.data, self.store, self._context = cfg, data, store, context
        self._examiners: dict[str, Examiner] = {}
        self.examiner, gguf = self._examiner_of(data), cfg.gguf_eval
        if gguf.enabled:
            reward, task = _reward_of(cfg), self.examiner.task
            console.say(f"Files are scored by {reward}." if reward else task.announcement(gguf))
            self.examiner.check_metric(cfg.pick.metric)
            if gguf.text:
                check_text_length(gguf, data.tokenizer, context)

    def describe(self, result: RunResult) -> None:
        """Note what the run is scored on."""
        result.eval_data, result.test_data = self.examiner.key, self.examiner.test_key
        if self.cfg.gguf_eval.enabled:
            result.task = self.examiner.summary
        result.task.columns = self.data.columns

    def key_of_losses(self, data: Data) -> str:
        """Losses under a trimmed vocabulary compare only with those under the same one."""
        if self.cfg.shrink.vocabulary and not self._hides_losses:
            return fingerprint([self.examiner.key, tokenizer_key(data.tokenizer)])
        return self.examiner.key

    def score(self, candidate: Candidate, label: str | None = None, unseen: bool = True) -> Scored:
        """`label` names a file that stands alone: its predictions are compared with no other's."""
        examiner, file = self._examiner_of(candidate.data), candidate.file
        quant, lines = examiner.score(file, file if label else candidate.reference, label, unseen)
        if not examiner.scorer_error and candidate.file == candidate.reference:
            examiner.check_metric(self.cfg.pick.metric, quant.scores)
        return self._of(candidate, quant, lines)

    def score_unseen(self, candidate: Candidate, quant: QuantResult) -> list[ExampleResult]:
        """Add the scores on the test and general rows to `quant`."""
        examiner, file = self._examiner_of(candidate.data), candidate.file
        return self._of(candidate, quant, examiner.score_unseen(file, file, file.level, quant))[1]

    def score_rivals(self, quant: QuantResult, split: str) -> None:
        """What a file that was just scored is held to, where that is no file."""

    def replies_per_s(self, candidate: Candidate) -> float | None:
        return self._examiner_of(candidate.data).replies_per_s(candidate.file)

    def grammar(self, candidate: Candidate) -> str | None:
        return self._examiner_of(candidate.data).grammar

    def check_scorers(self) -> None:
        for examiner in self._examiners.values():
            if error := examiner.scorer_error:
                raise ScorerError(
                    f"{error} Every reply is kept, in examples.jsonl and in the store, so the "
                    "same command scores them again without generating."
                ) from error

    def _examiner_of(self, data: Data) -> Examiner:
        """A shrunk model is asked the same questions in its own tokens."""
        if data.train.key not in self._examiners:
            gguf = self.cfg.gguf_eval
            scoring = gguf if gguf.enabled else replace(gguf, scorers=[], general=None)
            examiner = self._examiners[data.train.key] = Examiner(
                data, data.tokenizer, self.cfg.data, scoring, self.store, self._context
            )
            if gguf.enabled and (reward := _reward_of(self.cfg)):
                examiner.scorers[0].serve_as_reward(reward)
        return self._examiners[data.train.key]

    def _of(self, candidate: Candidate, quant: QuantResult, lines: list[ExampleResult]) -> Scored:
        quant.shape = candidate.shape
        if not self._hides_losses:
            return quant, [replace(line, shape=candidate.shape) for line in lines]
        for part in filter(None, (quant, quant.test, quant.general)):
            part.eval_loss = part.eval_loss_stderr = None
        quant.perplexity = quant.perplexity_stderr = quant.text = None
        return quant, [replace(line, shape=candidate.shape, loss=None) for line in lines]

    @property
    def _hides_losses(self) -> bool:
        """A softmax over fewer tokens flatters the loss. It stays where nothing else can rank."""
        has_another = bool(self.examiner.scorers) and self.cfg.pick.metric not in PER_TOKEN
        return self.cfg.shrink.vocabulary and has_another


class Bench(Scoring):
    """With a language model to start from."""

    def __init__(self, inputs: Inputs, teacher: Teacher | None = None) -> None:
        self.inputs, self.maker, self.teacher = inputs, Maker(inputs), teacher
        super().__init__(inputs.cfg, inputs.data, inputs.store, inputs.blueprint.longest_input())

    def describe(self, result: RunResult) -> None:
        super().describe(result)
        is_chat = self.data.train.answers is not None
        result.origin = origin_of(self.inputs.blueprint, is_chat)

    def score_teacher(self) -> Quality | None:
        """Its replies alone, since it may have other tokens. A server is sent no held-out row."""
        if not self.teacher or self.cfg.objective.asks_a_server or not self.examiner.scorers:
            return None
        try:
            file = self.teacher.file()
        except ExportError as error:
            console.warn(f"the teacher cannot be scored beside its student. {error}")
            return None
        return self.examiner.score_replies(file, "the teacher")
