"""LLM as a judge: another model grades each reply by a rubric, from 1 to 5."""

import json
import os
import re
import time
import urllib.error
import urllib.request
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPException
from pathlib import Path
from typing import Any

from cogexp.core import console
from cogexp.core.errors import ConfigError, first_line
from cogexp.core.files import read_json, write_json
from cogexp.core.store import content_hash, fingerprint
from cogexp.evaluate.scorers import Attempt, Mark, Scorer
from cogexp.evaluate.task import plain
from cogexp.runtime.asking import Replying, reply_to_all
from cogexp.runtime.llama.header import read_shards

VERSION = 1
KEY_VARIABLE = "COGEXP_JUDGE_API_KEY"
RUBRIC = "The reply is correct and complete, and says nothing that contradicts the reference."
_PROMPT = """Grade a reply to a request.

<request>
{request}
</request>

<reference>
{expected}
</reference>

<reply>
{reply}
</reply>

Rubric: {rubric}

How well does the reply meet the rubric, from 1 (not at all) to 5 (fully)?
Answer with the digit alone."""
_GRADE = re.compile(r"\W*(?:(?:grade|score|rating)\W*)?([1-5])(?:\s*/\s*5)?(?![\d-]|[.,]\d)", re.I)
_SIDE_BY_SIDE, _SECONDS, _TRIES, _GIVE_UP_AFTER = 4, 120, 3, 12
_BUSY = (429, 502, 503, 504)


class _Unanswered(Exception):
    """Some requests failed, so the grades must not be stored as final."""


class Judge(Scorer):
    metrics = ("judge_score",)
    is_quick = False

    def prepare(self) -> None:
        cfg = self.cfg
        if not cfg.judge:
            raise ConfigError(
                "The judge scorer needs gguf_eval.judge (--judge): a GGUF file, or a server's URL."
            )
        self._rubric = _read_rubric(cfg.rubric) if cfg.rubric else RUBRIC
        self._server = _Server(cfg.judge, cfg.judge_model) if "://" in cfg.judge else None
        self._file = Path(cfg.judge).expanduser()
        if self._server:
            self._identity: Any = [fingerprint(cfg.judge), self._server.model]
        else:
            self._identity = [content_hash(shard.path) for shard in read_shards(self._file)]

    def mark_all(self, attempts: Sequence[Attempt]) -> list[Mark]:
        prompts = [
            _PROMPT.format(
                request="\n\n".join(turn["content"] for turn in attempt.case.messages),
                expected=attempt.expected,
                reply=attempt.reply,
                rubric=self._rubric,
            )
            for attempt in attempts
        ]
        distinct = list(dict.fromkeys(prompts))
        said = dict(zip(distinct, self._stored_answers(distinct), strict=True))
        return [_mark(*said[prompt]) for prompt in prompts]

    def _stored_answers(self, prompts: list[str]) -> list[Any]:
        answers: list[Any] = []

        def make(folder: Path) -> None:
            answers.extend(
                self._server.ask_all(prompts) if self._server else self._ask_file(prompts)
            )
            if self._server and any(failure for _, failure in answers):
                raise _Unanswered
            write_json(folder / "grades.json", answers)

        inputs = {"version": VERSION, "judge": self._identity, "prompts": fingerprint(prompts)}
        try:
            return read_json(
                self.store.get("grades", inputs, make, "the judge's grades").path / "grades.json"
            )
        except _Unanswered:
            return answers

    def _ask_file(self, prompts: list[str]) -> list[tuple[str, str | None]]:
        how = Replying(4, "root ::= [1-5]", self.cfg.threads, self.cfg.gpu_layers, thinking=False)
        chats = [{"messages": [{"role": "user", "content": prompt}]} for prompt in prompts]
        replies = reply_to_all(self._file, chats, how, "Judging")
        return [(reply.text, reply.trouble) for reply in replies]


def _mark(said: str, failure: str | None) -> Mark:
    if failure is None and (grade := _GRADE.match(plain(said))):
        return Mark({"judge_score": (int(grade[1]) - 1) / 4})
    return Mark({}, reason=failure or f"the judge gave no grade, but {said[:60]!r}")


def _read_rubric(rubric: str) -> str:
    path = os.path.expanduser(rubric)  # noqa: PTH111 (a rubric's text may be too long a name)
    if os.path.isfile(path):  # noqa: PTH113
        return Path(path).read_text(encoding="utf-8-sig", errors="replace").strip()
    if re.fullmatch(r"\S+\.(txt|md)", rubric):
        raise ConfigError(f"The rubric {rubric} does not exist. Name a file, or give its text.")
    return rubric


class _Server:
    def __init__(self, url: str, model: str | None) -> None:
        if not url.startswith(("http://", "https://")):
            raise ConfigError(f"The judge's address {url} must start with http:// or https://.")
        url = url.rstrip("/").removesuffix("/chat/completions")
        self._url = url if url.count("/") > 2 else f"{url}/v1"
        self._failures = 0  # in a row
        try:
            served = [item["id"] for item in self._request("models")["data"]]
        except urllib.error.HTTPError as error:
            if error.code in (401, 403):
                raise ConfigError(f"The judge at {url} refuses us. Set {KEY_VARIABLE}.") from error
            served = []  # some servers list nothing
        except (ValueError, KeyError, TypeError):
            served = []
        except OSError as error:
            raise ConfigError(
                f"The judge at {url} does not answer: {first_line(error)}."
            ) from error
        if model is None and len(served) > 1:
            raise ConfigError(
                f"The judge at {url} has several models, such as {served[0]}. Name one in "
                "gguf_eval.judge_model (--judge-model)."
            )
        self.model = model or next(iter(served), "judge")

    def ask_all(self, prompts: list[str]) -> list[tuple[str, str | None]]:
        self._failures = 0
        pool = ThreadPoolExecutor(_SIDE_BY_SIDE)
        try:
            return list(
                console.progress(
                    "Judging", len(prompts), "reply", iterable=pool.map(self._ask, prompts)
                )
            )
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def _ask(self, prompt: str) -> tuple[str, str | None]:
        """What the judge said, and why it could not be asked."""
        messages = [{"role": "user", "content": prompt}]
        body = {"model": self.model, "messages": messages, "temperature": 0, "max_tokens": 512}
        failure = "the judge was not asked, after it had failed many times in a row"
        for pause in range(_TRIES if self._failures < _GIVE_UP_AFTER else 0):
            time.sleep(pause)
            try:
                said = self._request("chat/completions", body)["choices"][0]["message"]["content"]
            except (OSError, ValueError, LookupError, TypeError, HTTPException) as error:
                failure = f"the judge failed: {first_line(error)}"
                if getattr(error, "code", None) not in _BUSY:
                    self._failures += not isinstance(error, urllib.error.HTTPError)
                    break
            else:
                self._failures = 0
                return str(said or ""), None
        else:
            self._failures += 1
        return "", failure

    def _request(self, route: str, body: dict[str, Any] | None = None) -> Any:
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(
            f"{self._url}/{route}", data, {"Content-Type": "application/json"}
        )
        if key := os.environ.get(KEY_VARIABLE):
            request.add_unredirected_header("Authorization", f"Bearer {key}")
        with urllib.request.urlopen(request, timeout=_SECONDS) as reply:
            return json.load(reply)
