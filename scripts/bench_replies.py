"""How fast a loaded model replies, beside llama-cpp-python's own `create_chat_completion`.

    python scripts/bench_replies.py MODEL.gguf banking77/test.csv --rows 256

Each row is asked of both in turn, greedily and with the same threads. Then `predict` gets all rows
at once. Run nothing else meanwhile.
"""

import argparse
import time
from collections.abc import Callable
from contextlib import closing
from typing import Any

from llama_cpp import Llama

import cogexp
from cogexp.core.config.data import DataConfig
from cogexp.data.examples import sample_indices
from cogexp.data.records.reading import read_path
from cogexp.runtime.asking import asking
from cogexp.runtime.llama.jobs import default_threads


def timed(function: Callable[..., Any], *args: Any, **options: Any) -> tuple[float, Any]:
    time.sleep(0.02)  # the other side's threads spin for a while after their work
    start = time.perf_counter()
    result = function(*args, **options)
    return time.perf_counter() - start, result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("data")
    parser.add_argument("--rows", type=int, default=256)
    parser.add_argument("--max-reply-tokens", type=int, default=96)
    parser.add_argument("--threads", type=int, default=default_threads())
    options = parser.parse_args()
    records = list(read_path(DataConfig(options.data)))
    chats = [asking(records[at])["messages"] for at in sample_indices(len(records), options.rows)]
    threads, most = options.threads, options.max_reply_tokens
    peer = Llama(
        options.model, n_ctx=2048, n_threads=threads, n_threads_batch=threads, verbose=False
    )
    ours, theirs = [], []
    with closing(peer), cogexp.load(options.model, threads=threads, max_reply_tokens=most) as model:
        for chat in [chats[-1], *chats]:  # the first warms both up
            ours.append(timed(model.ask, chat[-1]["content"], chat[:-1]))
            theirs.append(timed(peer.create_chat_completion, chat, temperature=0, max_tokens=most))
        together, batched = timed(model.predict, [{"messages": chat} for chat in chats])
    alone, peers = (sum(seconds for seconds, _ in side[1:]) for side in (ours, theirs))
    replies = [reply for _, reply in ours[1:]]
    texts = [found["choices"][0]["message"]["content"] for _, found in theirs[1:]]
    for name, seconds, others in [
        ("ask", alone, replies),
        ("create_chat_completion", peers, texts),
        ("predict", together, batched),
    ]:
        same = sum(a == b for a, b in zip(replies, others, strict=True))
        print(
            f"{name}: {1000 * seconds / len(chats):.1f} ms a reply, of which ask takes "
            f"{alone / seconds:.2f}×. {same} of {len(chats)} replies are those of ask."
        )


if __name__ == "__main__":
    main()
