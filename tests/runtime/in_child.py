"""Functions for a child process to run. It imports this module, so nothing heavy is here."""

import os
import signal
import sys
import time
from dataclasses import replace
from pathlib import Path

from cogexp.core.errors import DataError
from cogexp.runtime.llama.child import report, run_in_child
from cogexp.runtime.llama.jobs import Runtime, Sampling


def chatter():
    print("a stray print")
    os.write(2, b"from the log \xff\n")
    for step in range(3):
        report(step)
    return sorted({"torch", "transformers", "pytest"} & set(sys.modules))


def refuse():
    raise DataError("faq.csv is empty.")


def have_a_bug():
    return 1 / 0


def die_of(number):
    os.kill(os.getpid(), signal.Signals(number))


def say_pid_and_wait():
    report(os.getpid())
    time.sleep(600)


def wait_in_child(on_progress=lambda pid: print(pid, flush=True)):
    run_in_child(say_pid_and_wait, on_progress=on_progress)


def add_in_child(queue):
    queue.put(run_in_child(sum, [1, 2]))


def decode(path, tokens, context):
    from cogexp.runtime.llama.model import Model

    with Model(path, Runtime(context=context, batch=128)) as model:
        model.feed(tokens)


def share_with_no_sequence(path):
    from cogexp.runtime.llama.model import Model

    with Model(path) as model:
        model.share(0, 1000)


def read_vocabulary(path, text):
    from cogexp.runtime.llama.vocabulary import Vocabulary

    with Vocabulary(Path(path)) as vocabulary:
        ids = vocabulary.tokenize(text)
        found = {
            "ids": ids,
            "plain_ids": vocabulary.tokenize(text, parse_special=False),
            "text": vocabulary.detokenize(ids),
            "end_tokens": vocabulary.end_tokens,
            "architecture": vocabulary.metadata["general.architecture"],
            "prompt": vocabulary.render([{"role": "user", "content": text}]),
        }
    with Vocabulary(Path(path), {"tokenizer.ggml.add_bos_token": True}) as vocabulary:
        found["with_bos"] = [vocabulary.encode_prompt(x) for x in ("a", "<|endoftext|>a")]
    return found


def logits(path, ids, gpu_layers=0):
    from cogexp.runtime.llama.model import Model

    with Model(path, Runtime(batch=32, gpu_layers=gpu_layers)) as model:
        return model.logits(ids)


def has_gpu():
    from cogexp.runtime.llama.library import lib

    return lib.llama_supports_gpu_offload()


def run(path, jobs, runtime, sampling=None, can_rewind=True):
    """The replies, the scored logits by job and position, and the count of decoded tokens."""
    from cogexp.runtime.llama.generation import run_jobs
    from cogexp.runtime.llama.model import Model

    rows, sizes = {}, []
    with Model(path, replace(runtime, flash_attention=False)) as model:
        plain_decode, model.can_rewind = model.decode, can_rewind
        model.decode = lambda entries: sizes.append(len(entries)) or plain_decode(entries)

        def keep(index, position, row):
            assert (index, position) not in rows
            rows[index, position] = row.copy()

        ended = list(run_jobs(model, jobs, sampling or Sampling(12), keep))
    assert sorted(index for index, _ in ended) == list(range(len(jobs)))
    return [reply for _, reply in sorted(ended, key=lambda item: item[0])], rows, sum(sizes)


def draw(path, logits, samplings, count):
    from cogexp.runtime.llama.generation import Sampler
    from cogexp.runtime.llama.model import Model

    with Model(path) as model:
        samplers = [Sampler(model, sampling, 0, None) for sampling in samplings]
        return [[sampler.pick(logits) for _ in range(count)] for sampler in samplers]


def three_tokens(_, count):
    return count == 3
