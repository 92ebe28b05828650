"""Faults of the chat template, found by trying the known formats in its place."""

import json
import re
from collections.abc import Container
from dataclasses import dataclass, replace

from cogexp.doctor.examined_file import TEMPLATE, Chat, ExaminedFile, is_tag
from cogexp.doctor.findings import Cause, Finding, quote, some
from cogexp.doctor.talk import MARKER, QUESTIONS, Talk

_ALL = len(QUESTIONS)
_CLEAR_LEAD = 3  # more real replies than the file's own template: beyond a weak model's luck
_OR_TRAINING = (
    "But the vocabulary was made for the file's template. If the model was fine-tuned in that one, "
    "the training failed, and no template mends it: train again, with more steps or a lower rate."
)


@dataclass(frozen=True)
class Format:
    """Each turn is a pattern with {} for its content."""

    name: str
    system: str
    user: str
    assistant: str  # {eos} stands for the model's own end token
    spelt_out: bool = False  # made for vocabularies with no tokens for it, so any model may know it

    @property
    def markers(self) -> set[str]:
        return set(MARKER.findall(self.user + self.assistant))

    def is_native(self, special: Container[str]) -> bool:
        """Whether a vocabulary with these special tokens was made for this format."""
        return bool(self.markers) and all(marker in special for marker in self.markers)

    def prompt(self, question: str, eos: str) -> str:
        turn = self.user.replace("{eos}", eos).replace("{}", question)
        return turn + self.assistant.partition("{}")[0]

    def closing(self, eos: str) -> str:
        return self.assistant.partition("{}")[2].replace("{eos}", eos)

    def template(self) -> str:
        """The format in Jinja, for a file's metadata. It knows nothing of tools."""
        return (
            "{% for message in messages %}"
            f"{{% if message['role'] == 'system' %}}{_expression(self.system)}"
            f"{{% elif message['role'] == 'assistant' %}}{_expression(self.assistant)}"
            f"{{% else %}}{_expression(self.user)}{{% endif %}}"
            "{% endfor %}{% if add_generation_prompt %}"
            f"{_expression(self.assistant.partition('{}')[0])}{{% endif %}}"
        )


def _expression(pattern: str) -> str:
    names = {"{}": "message['content']", "{eos}": "eos_token"}
    parts = [
        names.get(part) or json.dumps(part, ensure_ascii=False)
        for part in re.split(r"(\{\}|\{eos\})", pattern)
        if part
    ]
    return "{{ " + " + ".join(parts) + " }}" if parts else ""


def _by_role(name: str, turn: str, spelt_out: bool = False) -> Format:
    system, user, assistant = (turn.replace("ROLE", r) for r in ("system", "user", "assistant"))
    return Format(name, system, user, assistant, spelt_out)


FORMATS = (
    _by_role("ChatML", "<|im_start|>ROLE\n{}<|im_end|>\n"),
    _by_role("Llama 3", "<|start_header_id|>ROLE<|end_header_id|>\n\n{}<|eot_id|>"),
    _by_role("Phi-3", "<|ROLE|>\n{}<|end|>\n"),
    _by_role("Phi-4", "<|im_start|>ROLE<|im_sep|>{}<|im_end|>"),
    _by_role("Granite", "<|start_of_role|>ROLE<|end_of_role|>{}<|end_of_text|>\n"),
    Format(
        "Gemma",
        "<start_of_turn>user\n{}<end_of_turn>\n",
        "<start_of_turn>user\n{}<end_of_turn>\n",
        "<start_of_turn>model\n{}<end_of_turn>\n",
    ),
    Format("DeepSeek", "{}", "<｜User｜>{}", "<｜Assistant｜>{}{eos}"),
    Format("Llama 2 or Mistral", "{}\n\n", "[INST] {} [/INST]", "{}{eos}", spelt_out=True),
    _by_role("Zephyr", "<|ROLE|>\n{}{eos}\n", spelt_out=True),
    Format(
        "Alpaca", "{}\n\n", "### Instruction:\n{}\n\n", "### Response:\n{}{eos}\n\n", spelt_out=True
    ),
    Format("Vicuna", "{}\n\n", "USER: {}\n", "ASSISTANT:{}{eos}\n", spelt_out=True),
)


@dataclass(frozen=True)
class Candidate:
    name: str
    template: str
    chat: Chat
    native: bool  # the vocabulary has tokens for its markers, or the reference vouches for it


@dataclass(frozen=True)
class Trial:
    of: Candidate
    talk: Talk

    def finding(self, cause: Cause, evidence: str) -> Finding:
        remedy = f"With {self.of.name}, {self.talk.summary()}: {self.talk.best()}."
        return Finding(cause, evidence, remedy, repair={TEMPLATE: self.of.template})


def template_renders(examined: ExaminedFile) -> Finding | None:
    chat = examined.rendered
    if isinstance(chat, Chat):
        if next(iter(QUESTIONS)) in chat.questions[0]:
            return None
        chat = f"The chat template drops the user's words: it writes {quote(chat.questions[0])}"
    if chat is None:
        return None
    examined.observe("chat", "its template fails")
    evidence = f"{chat[:300].rstrip('.')}."
    trial = _best_trial(examined, spelt_out=True)
    if trial is None:
        remedy = "No known format gives real replies. --reference can supply the right template."
        return Finding(Cause.WRONG_CHAT_TEMPLATE, evidence, remedy)
    return trial.finding(Cause.WRONG_CHAT_TEMPLATE, evidence)


def template_present(examined: ExaminedFile) -> Finding | None:
    """A base model has no template and needs none, so only a model that can chat is at fault."""
    if examined.rendered is not None:
        return None
    examined.observe("chat", "no template: a base model")
    sound = examined.sound_header
    if sound and TEMPLATE not in sound.metadata:
        return None
    trial = _best_trial(examined, spelt_out=examined.is_large)
    if trial is None or not _ends_like_a_chat_model(examined, trial):
        return None
    examined.observe("chat", "no template")
    return trial.finding(
        Cause.NO_CHAT_TEMPLATE,
        f"The file has no {TEMPLATE}, yet it is a chat model: it answers in {trial.of.name}, and "
        "ends its turn. Without a template, programs guess a format.",
    )


def _ends_like_a_chat_model(examined: ExaminedFile, trial: Trial) -> bool:
    """A large base model may answer in any format. It rarely knows how that one ends a turn."""
    if not trial.of.native:
        return trial.talk.on_subject >= 2 and trial.talk.ended >= _ALL - 1
    closers = [
        token for token, text in examined.facts.ends.items() if text in trial.of.chat.closing
    ]
    return sum(reply.end_token in closers for reply in trial.talk.replies) >= 2


def template_fits(examined: ExaminedFile) -> Finding | None:
    chat, own = examined.chat, examined.talk
    if chat is None or own is None:
        return None
    markers = dict.fromkeys(MARKER.findall(chat.questions[0] + chat.closing))
    unknown = [marker for marker in markers if marker not in examined.special]
    opening = chat.questions[0].removeprefix(examined.facts.bos_text)
    native = not unknown and any(is_tag(text) and text in opening for text in examined.special)
    far_behind = own.real <= _ALL - _CLEAR_LEAD
    if not far_behind and (native or (own.real == _ALL and not unknown)):
        return None
    trial = _best_trial(examined, spelt_out=far_behind, besides=chat.questions)
    evidence = f"With the file's template, {own.summary()}: {own.worst()}."
    if unknown:
        evidence += f" It writes {some(unknown)}, for which the vocabulary has no token."
    if trial is None:
        return _ends_its_turns(examined, own, evidence) if unknown else None
    lead = trial.talk.real - own.real
    made_for_it = trial.of.native and not native and trial.talk.on_subject >= 2
    finding = trial.finding(Cause.WRONG_CHAT_TEMPLATE, evidence)
    if lead >= _CLEAR_LEAD and native and not trial.of.native:
        return replace(finding, remedy=f"{finding.remedy} {_OR_TRAINING}", likely=True)
    if lead >= _CLEAR_LEAD or (made_for_it and lead > 0):
        return finding
    if made_for_it and unknown:
        remedy = f"It does as well in both, so it may have been tuned that way. {finding.remedy}"
        return Finding(finding.cause, evidence, remedy, fault=False, likely=True)
    return None


def _ends_its_turns(examined: ExaminedFile, own: Talk, evidence: str) -> Finding | None:
    """A narrow fine-tune knows none of the answers. It still ends its turns in its own format."""
    native = [form for form in FORMATS if form.is_native(examined.special)]
    trials = _trials(examined, _from_reference(examined) + _from(examined, native))
    best = max(trials, key=lambda trial: trial.talk.ended, default=None)
    if best is None or not own.ended < best.talk.ended == _ALL:
        return None
    ends = f"{own.ended} of {_ALL} are real and end by themselves; in {best.of.name}, all do."
    return replace(best.finding(Cause.WRONG_CHAT_TEMPLATE, f"{evidence} {ends}"), likely=True)


def _best_trial(
    examined: ExaminedFile, spelt_out: bool, besides: list[str] | None = None
) -> Trial | None:
    """The reference's template comes first, then formats made for this vocabulary, then others.

    A model often copes with a format that is not its own, so a later round is no rival to an
    earlier one that convinces.
    """
    native = [form for form in FORMATS if form.is_native(examined.special)]
    others = [form for form in FORMATS if form.spelt_out and spelt_out and form not in native]
    for candidates in (_from_reference(examined), _from(examined, native), _from(examined, others)):
        trials = _trials(examined, [each for each in candidates if each.chat.questions != besides])
        if convincing := [trial for trial in trials if trial.talk.convinces]:
            return max(convincing, key=lambda t: (t.talk.real, t.talk.ended, t.talk.on_subject))
    return None


def _trials(examined: ExaminedFile, candidates: list[Candidate]) -> list[Trial]:
    prompts = [prompt for each in candidates for prompt in each.chat.questions]
    replies = examined.ask(prompts) if prompts else None
    if not replies:
        return []
    return [
        Trial(each, Talk(each.chat.questions, replies[at * _ALL : (at + 1) * _ALL]))
        for at, each in enumerate(candidates)
    ]


def _from(examined: ExaminedFile, formats: list[Format]) -> list[Candidate]:
    eos = examined.facts.eos_text
    return [
        Candidate(
            f"the {form.name} format",
            form.template(),
            Chat([form.prompt(text, eos) for text in QUESTIONS], [], form.closing(eos), None),
            form.is_native(examined.special),
        )
        for form in formats
    ]


def _from_reference(examined: ExaminedFile) -> list[Candidate]:
    template = examined.sound_header.metadata.get(TEMPLATE) if examined.sound_header else None
    chat = examined.render(template, examined.facts) if isinstance(template, str) else None
    if isinstance(template, str) and isinstance(chat, Chat):
        return [Candidate("the reference's template", template, chat, True)]
    return []
