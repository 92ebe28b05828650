"""A GGUF file's replies to chats, asked with its own template as a server would ask."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cogexp.core import console
from cogexp.runtime.chat.renderer import Renderer, TemplateRefusal
from cogexp.runtime.llama.child import report, run_in_child
from cogexp.runtime.llama.files import trained_context
from cogexp.runtime.llama.jobs import Job, Runtime, Sampling, batched_runtime

if TYPE_CHECKING:
    from cogexp.runtime.llama.vocabulary import Vocabulary

Chat = dict[str, Any]  # its "messages", and perhaps "tools"

_CHATS_AT_ONCE = 512


@dataclass(frozen=True)
class Replying:
    max_tokens: int = 512
    grammar: str | None = None
    threads: int | None = None
    gpu_layers: int | str = "auto"
    thinking: bool = True  # False asks a template to leave it out
    sampling: Sampling = field(default_factory=Sampling)


@dataclass(frozen=True)
class Said:
    text: str
    ended: bool = True
    trouble: str | None = None  # why the model could not be asked


def asking(record: Chat) -> Chat:
    """A row that has its answer is asked without it."""
    messages = record["messages"]
    while len(messages) > 1 and messages[-1]["role"] == "assistant":
        messages = messages[:-1]
    return record | {"messages": messages}


def reply_to_all(path: Path, chats: Sequence[Chat], how: Replying, title: str | None) -> list[Said]:
    """Without a `title` it shows no progress."""
    said: list[Said] = []
    with console.progress(title or "", len(chats), "reply", hidden=not title) as bar:

        def take(batch: list[Said]) -> None:
            said.extend(batch)
            bar.update(len(batch))

        run_in_child(report_replies, path, chats, how, doing="replying", on_progress=take)
    return said


def report_replies(path: Path, chats: Iterable[Chat], how: Replying) -> None:
    """In a child: reports the replies in the chats' order, in lists, as they become known."""
    for batch in replies(path, chats, how):
        report(batch)


def replies(
    path: Path,
    chats: Iterable[Chat],
    how: Replying,
    watch: Callable[[str, int], bool] | None = None,
) -> Iterator[list[Said]]:
    """In a child. `watch` sees each reply grow, as `Job.is_over` does."""
    from cogexp.runtime.llama.generation import run_jobs
    from cogexp.runtime.llama.model import Model
    from cogexp.runtime.llama.vocabulary import Vocabulary

    chats, longest, model = iter(chats), trained_context(path), None
    with Vocabulary(path) as vocabulary:
        while chunk := list(islice(chats, _CHATS_AT_ONCE)):
            posed = [_job(vocabulary, chat, how, longest) for chat in chunk]
            done = {at: job for at, job in enumerate(posed) if isinstance(job, Said)}
            places = [at for at in range(len(posed)) if at not in done]
            jobs = [replace(job, is_over=watch) for job in posed if isinstance(job, Job)]
            given = 0
            if jobs:
                runtime = batched_runtime(Runtime(how.threads, gpu_layers=how.gpu_layers), jobs)
                if model is None or model.context_size < runtime.context:
                    if model:
                        model.close()
                    model = Model(path, runtime)
                for index, reply in run_jobs(model, jobs, how.sampling):
                    trouble = (
                        "the model's logits are not numbers" if reply.stop == "invalid" else None
                    )
                    done[places[index]] = Said(reply.text, reply.stop == "end", trouble)
                    ready = []
                    while given in done:
                        ready.append(done.pop(given))
                        given += 1
                    if ready:
                        yield ready
            if done:
                yield [done[at] for at in sorted(done)]


def _job(vocabulary: "Vocabulary", chat: Chat, how: Replying, context: int) -> Job | Said:
    tokenizer, messages = FileTokenizer(vocabulary, "tools" in chat), chat["messages"]
    if not tokenizer.chat_template:  # a model of plain text goes on from the words
        text = "\n".join(turn["content"] for turn in messages)
    else:
        render = Renderer(tokenizer, {} if how.thinking else {"enable_thinking": False})
        try:
            text = render(messages, chat.get("tools"), prompt=True)
        except TemplateRefusal as error:
            return Said("", False, str(error))
    ids = vocabulary.encode_prompt(text)
    if not 0 < len(ids) < context:
        return Said(
            "", False, f"the prompt has {len(ids):,} tokens, and the model takes {context:,}"
        )
    limit = min(how.max_tokens, context - len(ids))
    return Job(ids, prompt_length=len(ids), max_tokens=limit, grammar=how.grammar)


class FileTokenizer:
    """As much of a transformers tokenizer as rendering needs."""

    def __init__(self, vocabulary: "Vocabulary", for_tools: bool) -> None:
        self._vocabulary = vocabulary
        named = vocabulary.chat_template("tool_use") if for_tools else None
        self.chat_template = named or vocabulary.chat_template()
        tokens = {"bos_token": vocabulary.bos, "eos_token": vocabulary.eos}
        self.special_tokens_map = {
            name: vocabulary.detokenize([token])
            for name, token in tokens.items()
            if token is not None
        }
        self.eos_token = self.special_tokens_map.get("eos_token")

    def get_chat_template(self, tools: Any = None) -> str | None:
        return self.chat_template

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        return self._vocabulary.tokenize(text, add_special=add_special_tokens)
