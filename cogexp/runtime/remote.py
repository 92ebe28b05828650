"""A model on an OpenAI-compatible server."""

import json
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from itertools import islice
from typing import Any
from urllib.parse import SplitResult, parse_qsl, unquote, urlsplit

import openai

from cogexp.core import console
from cogexp.core.errors import CogexpError, ConfigError, first_line
from cogexp.runtime.asking import Chat, Said

_SIDE_BY_SIDE = 4
_RETRIES = 6  # the client waits as long as Retry-After says, or else longer each time
_ONE_CHAT_REFUSED = (400, 413, 422)  # as too long, or by a content filter
_AZURE_DEPLOYMENT = "/openai/deployments/"
_HEADERS = ("host", "accept", "accept-encoding", "content-type", "content-length", "user-agent")
_SHORTEST_SECRET = 4  # in a query. To hide "1" would garble every number of a message.


@dataclass(frozen=True)
class Completion(Said):
    calls: int = 0  # of tools, which the server parsed. Each is a line of JSON that ends the text.


def _split(url: str) -> SplitResult:
    """No message quotes the URL, which may hold a password."""
    try:
        parts = urlsplit(url)
        # After a / or a # in a password, the user's name would be taken for the host.
        is_sound = parts.port != 0 and "@" not in parts.path + parts.query + parts.fragment
    except ValueError:
        is_sound = False
    if not is_sound:
        raise ConfigError(
            "A server's URL cannot be read. Check its port, and write / ? # @ in a password or "
            "a query as %2F %3F %23 %40."
        )
    if parts.scheme not in ("http", "https") or not parts.hostname:
        raise ConfigError("A server's URL must start with http:// or https://, and a host.")
    return parts


class RemoteModel:
    def __init__(self, url: str, model: str | None, key_variable: str, model_setting: str) -> None:
        """The only key that is sent is the one in `key_variable`.

        `model_setting` is where the user names a model, for a server that has several.
        """
        parts = _split(url)
        path = parts.path.rstrip("/").removesuffix("/chat/completions")
        if not parts.path.strip("/"):
            path = "/openai/v1" if str(parts.hostname).endswith(".azure.com") else "/v1"
        # For messages and the store: a password or a query may be a secret.
        self.address = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{path}"
        self._has_password = parts.password is not None
        self._key_variable, self._key = key_variable, os.environ.get(key_variable, "").strip()
        values = [x.partition("=")[2] for x in parts.query.split("&")]
        values = [x for x in values if len(x) >= _SHORTEST_SECRET] + [parts.password or ""]
        self._secrets = {self._key, *values, *map(unquote, values)} - {""}
        self._takes_temperature = True
        self._client = openai.OpenAI(
            base_url=f"{parts.scheme}://{parts.netloc}{path}",
            api_key="unused",
            default_query=dict(parse_qsl(parts.query)),
            max_retries=_RETRIES,
            # A redirect would take the rows, and Azure's header with the key, to another host.
            http_client=openai.DefaultHttpxClient(
                follow_redirects=False, event_hooks={"request": [self._sign]}
            ),
        )
        deployment = path.partition(_AZURE_DEPLOYMENT)[2]
        self.model = model or deployment or self._only_model(model_setting)

    def replies(self, chats: Sequence[Chat], title: str | None) -> Iterator[tuple[int, Completion]]:
        """Each reply with its chat's place, as it comes. Without a `title` it shows no progress.

        Where the server fails, the replies that were under way still come before the error.
        """
        waiting, running = enumerate(chats), dict[Future[Completion], int]()
        failure: BaseException | None = None
        pool = ThreadPoolExecutor(_SIDE_BY_SIDE)
        with console.progress(title or "", len(chats), "reply", hidden=not title) as bar:
            while True:
                for at, chat in islice(waiting, 0 if failure else _SIDE_BY_SIDE - len(running)):
                    running[pool.submit(self.reply, chat)] = at
                if not running:
                    break
                for future in wait(running, return_when=FIRST_COMPLETED).done:
                    at, failure = running.pop(future), failure or future.exception()
                    if not future.exception():
                        bar.update()
                        yield at, future.result()
        if failure:
            raise failure

    def reply(self, chat: Chat) -> Completion:
        """It has no limit on tokens, which a reasoning model would spend before it says a word.

        A chat may have a "temperature", which is otherwise 0.
        """
        body: dict[str, Any] = {"temperature": 0} | chat
        if not self._takes_temperature:
            del body["temperature"]
        try:
            completion = self._client.chat.completions.create(model=self.model, **body)
        except openai.APIError as error:
            if getattr(error, "status_code", None) not in _ONE_CHAT_REFUSED:
                raise self._error(error) from error
            if "temperature" in body and "temperature" in error.message:
                self._takes_temperature = False  # reasoning models allow only their own
                return self.reply(chat)
            return Completion("", False, f"{self.address} refused it: {self._reason(error)}")
        except ValueError as error:
            raise CogexpError(f"{self.address} does not answer in JSON. Check the URL.") from error
        if not getattr(completion, "choices", None):
            raise CogexpError(f"{self.address} does not answer with a chat reply. Check the URL.")
        choice = completion.choices[0]
        calls = [
            json.dumps({"name": x.function.name, "arguments": x.function.arguments or "{}"})
            for x in choice.message.tool_calls or ()
        ]
        text = "\n".join(filter(None, [choice.message.content, *calls]))
        ended = choice.finish_reason not in ("length", "content_filter")
        return Completion(text, ended, calls=len(calls))

    def _sign(self, request: Any) -> None:
        """The client adds what OPENAI_* variables hold, which is meant for another server."""
        kept = (*_HEADERS, "authorization") if self._has_password else _HEADERS
        for name in [name for name in request.headers if name.lower() not in kept]:
            del request.headers[name]
        if self._key and _AZURE_DEPLOYMENT in self.address:
            request.headers["api-key"] = self._key
        elif self._key:
            request.headers["Authorization"] = f"Bearer {self._key}"

    def _only_model(self, setting: str) -> str:
        try:
            page = self._client.with_options(max_retries=2).models.list()
            served = [item.id for item in page.data]
        except (openai.APIConnectionError, openai.AuthenticationError) as error:
            raise self._error(error) from error
        except (openai.APIError, ValueError, TypeError, AttributeError):
            served = []  # some servers list nothing, and the first request shows if this one works
        if len(served) > 1:
            raise ConfigError(
                f"{self.address} has several models, such as {served[0]}. Name one in {setting}."
            )
        return next(iter(served), "default")

    def _error(self, error: openai.APIError) -> CogexpError:
        reason = self._reason(error)
        if isinstance(error, openai.APIConnectionError):
            return CogexpError(f"{self.address} does not answer: {reason}. Check that it runs.")
        if isinstance(error, openai.AuthenticationError | openai.PermissionDeniedError):
            advice = f"Put its key in {self._key_variable}"
        elif isinstance(error, openai.RateLimitError | openai.InternalServerError):
            advice = "Try again later"
        else:
            advice = "Check the URL and the model's name"
        return CogexpError(f"{self.address} answers {reason}. {advice}.")

    def _reason(self, error: openai.APIError) -> str:
        if not isinstance(error, openai.APIStatusError):
            text = first_line(error.__cause__ or error)
        else:
            said = error.body.get("message") if isinstance(error.body, dict) else error.body
            text = f"HTTP {error.status_code}: {said or error.response.reason_phrase}"
        for secret in sorted(self._secrets, key=len, reverse=True):  # a server may quote them
            text = text.replace(secret, "…")
        return " ".join(text.split())[:300].rstrip(".")
