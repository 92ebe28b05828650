"""Ways to break a sound ChatML Llama in F16. scripts/check_doctor.py uses them on a real model."""

import shutil
import struct
from collections.abc import Callable
from dataclasses import dataclass, replace
from random import Random

import numpy as np

from cogexp.runtime.llama.child import run_in_child
from cogexp.runtime.llama.header import read_header
from cogexp.runtime.llama.quantizer import quantize_file
from cogexp.runtime.llama.rewrite import write_copy

TEMPLATE = "tokenizer.chat_template"
EOS = "tokenizer.ggml.eos_token_id"
ADD_BOS = "tokenizer.ggml.add_bos_token"
LLAMA_2 = (
    "{% for m in messages %}{% if m.role == 'assistant' %}{{ m.content + eos_token }}"
    "{% else %}[INST] {{ m.content }} [/INST]{% endif %}{% endfor %}"
)
LLAMA_3 = (
    "{% for m in messages %}<|start_header_id|>{{ m.role }}<|end_header_id|>\n\n{{ m.content }}"
    "<|eot_id|>{% endfor %}"
    "{% if add_generation_prompt %}<|start_header_id|>assistant<|end_header_id|>\n\n{% endif %}"
)


def token(path, text):
    return read_header(path).metadata["tokenizer.ggml.tokens"].read().index(text)


def edit(source, target, changes):
    write_copy([read_header(source)], changes, target)
    return target


def metadata(changes):
    """`changes` may be a function of the sound file's path."""
    return lambda source, target: edit(
        source, target, changes(source) if callable(changes) else changes
    )


def tensors(change):
    """`change` maps a tensor's entry to another, or to None."""

    def make(source, target):
        header = read_header(source)
        kept = [new for tensor in header.tensors if (new := change(tensor))]
        write_copy([replace(header, tensors=kept)], {}, target)

    return make


def weights(change, *names):
    """`change` edits the rows of each F16 tensor whose name holds one of `names`, in place."""

    def make(source, target):
        shutil.copyfile(source, target)
        for tensor in read_header(target).tensors:
            if tensor.type_name == "F16" and any(name in tensor.name for name in names):
                rows = np.memmap(target, np.float16, "r+", tensor.offset, tensor.shape[::-1])
                change(rows)
                rows.flush()

    return make


def quantized(level):
    return lambda source, target: run_in_child(quantize_file, source, target, level)


def cut(source, target):
    target.write_bytes(source.read_bytes()[:-12345])


def with_holes(source, target):
    data = source.read_bytes()
    target.write_bytes(data[: len(data) // 2].ljust(len(data), b"\0"))


def unknown_type(source, target):
    data = bytearray(source.read_bytes())
    struct.pack_into("<I", data, read_header(source).table[1] - 12, 77)
    target.write_bytes(data)


def unknown_end_token(source, target):
    """llama.cpp stops at <|im_end|> whatever the metadata says, so it gets another spelling."""
    edit(source, target, {EOS: token(source, "<|endoftext|>")})
    data, end = target.read_bytes(), read_header(target).data_start
    target.write_bytes(data[:end].replace(b"<|im_end|>", b"<|im_fin|>") + data[end:])


def second_bos(source):
    template = read_header(source).metadata[TEMPLATE]
    bos = token(source, "<|im_start|>")
    return {
        TEMPLATE: "{{ bos_token }}" + template,
        ADD_BOS: True,
        "tokenizer.ggml.bos_token_id": bos,
    }


def shuffle(rows):
    rows[:] = np.random.default_rng(0).permutation(rows)


def mutated(source, seed):
    """The file's bytes with one seeded change, aimed at the fields that a reader must believe."""
    random, header, data = Random(seed), read_header(source), bytearray(source.read_bytes())
    start, end = random.choice(list(header.spans.values()))
    at = random.choice(
        [
            random.randrange(4, 24),
            random.randrange(start, end),
            end - 4,
            end - 4,
            random.randrange(*header.table),
            random.randrange(len(data)),
        ]
    )
    if random.random() < 0.1:
        return bytes(data[:at])
    patch = random.choice(
        [
            bytes([data[at] ^ 1 << random.randrange(8)]),
            random.randbytes(random.choice([1, 4, 8])),
            struct.pack("<I", random.choice([0, 1, 3, 255, 2**31 - 1, 2**32 - 1])),
        ]
    )
    data[at : at + len(patch)] = patch
    return bytes(data)


@dataclass(frozen=True)
class Fault:
    cause: str
    make: Callable
    evidence: str  # words that the evidence must hold
    reference: bool = False  # only a comparison can show it
    fixable: bool = False
    structural: bool = False


def structural(cause, make, evidence):
    return Fault(cause, make, evidence, structural=True)


UP = "blk.1.ffn_up.weight"
FAULTS = {
    "no file": structural("missing_file", lambda source, target: None, "no file"),
    "LFS pointer": structural(
        "not_gguf",
        lambda source, target: target.write_text("version https://git-lfs.github.com/spec/v1\n"),
        "Git LFS",
    ),
    "cut short": structural("truncated", cut, "12345 bytes short"),
    "lone shard": structural(
        "missing_shard", metadata({"split.count": 3, "split.no": 0}), "one of 3 shards"
    ),
    "adapter": structural("not_a_language_model", metadata({"general.type": "adapter"}), "LoRA"),
    "unknown tensor type": structural("unsupported", unknown_type, "type 77"),
    "unknown architecture": structural(
        "unsupported", metadata({"general.architecture": "llama9"}), "llama9"
    ),
    "unknown pre-tokenizer": structural(
        "unsupported", metadata({"tokenizer.ggml.pre": "novel"}), "novel"
    ),
    "missing tensor": structural("bad_tensors", tensors(lambda t: t.name != UP and t), UP),
    "misshapen tensor": structural(
        "bad_tensors",
        tensors(lambda t: replace(t, shape=(t.shape[0], 32)) if t.name == UP else t),
        UP,
    ),
    "NaN in a tensor": structural("bad_tensors", weights(lambda w: w[3].fill(np.nan), UP), UP),
    "zeros from half way": Fault("bad_tensors", with_holes, "only zeros"),
    "rows out of order": Fault(
        "bad_tensors", weights(shuffle, "attn_v"), "attn_v.weight", reference=True
    ),
    "tiny context": Fault(
        "decode_error", metadata({"llama.context_length": 16}), "returned 1", fixable=True
    ),
    "failed assertion": Fault("crash", metadata({"llama.block_count": 100_000}), "SIGABRT"),
    "no template": Fault("no_chat_template", metadata({TEMPLATE: None}), "ChatML", fixable=True),
    "Llama 2's template": Fault(
        "wrong_chat_template", metadata({TEMPLATE: LLAMA_2}), "[INST]", fixable=True
    ),
    "Llama 3's template": Fault(
        "wrong_chat_template", metadata({TEMPLATE: LLAMA_3}), "<|eot_id|>", fixable=True
    ),
    "two BOS": Fault("double_bos", metadata(second_bos), "starts with 3", fixable=True),
    "ordinary EOS": Fault(
        "wrong_eos", metadata(lambda path: {EOS: token(path, "Ġis")}), "' is'", fixable=True
    ),
    "unknown end of turn": Fault("wrong_eos", unknown_end_token, "run on past", fixable=True),
    "EOS after the prompt": Fault(
        "wrong_eos", metadata({"tokenizer.ggml.add_eos_token": True}), "add_eos", fixable=True
    ),
    "other pre-tokenizer": Fault(
        "tokenizer_mismatch",
        metadata({"tokenizer.ggml.pre": "llama-bpe"}),
        "splits differently",
        reference=True,
        fixable=True,
    ),
    "other rope base": Fault(
        "metadata_mismatch",
        metadata({"llama.rope.freq_base": 50.0}),
        "llama.rope.freq_base is 50",
        reference=True,
        fixable=True,
    ),
    "three values a weight": Fault(
        "quantization_damage", quantized("TQ2_0"), "Worst tensors", reference=True
    ),
    "scrambled weights": Fault("garbled_output", weights(shuffle, "blk."), "Its loss"),
}
