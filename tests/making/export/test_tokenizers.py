import random
from dataclasses import replace

import pytest
import sentencepiece
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from cogexp.core.config.shipping import QuantizingConfig
from cogexp.core.errors import ExportError
from cogexp.making.export import splitting
from cogexp.making.export.splitting import read_tokenizer, try_splittings
from cogexp.making.export.stage import check_exportable
from cogexp.making.export.verify import verify_tokenizer
from cogexp.making.export.vocabulary import read_vocabulary
from cogexp.runtime.llama.child import run_in_child
from cogexp.runtime.llama.header import read_header
from tests.making.export.models import TEXT, byte_level, config_of, from_pieces, random_model, save
from tests.tiny import tiny_tokenizer

GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
QWEN2 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
LLAMA3 = QWEN2.replace(r"|\p{N}|", r"|\p{N}{1,3}|")


def fresh_texts():
    """Shuffled scraps, which the export's own probes do not hold."""
    draw = random.Random(0)
    starts = [[draw.randrange(len(TEXT)) for _ in range(12)] for _ in range(200)]
    return ["".join(TEXT[at : at + draw.randint(1, 9)] for at in line) for line in starts]


def tokenizer_file(tokenizer, folder):
    vocabulary = read_vocabulary(tokenizer, config_of("llama"), len(tokenizer))
    found = splitting.find_splitting(tokenizer, vocabulary)
    replace(vocabulary, splitting=found).write_alone(folder / "vocabulary.gguf")
    return folder / "vocabulary.gguf"


def read(path, texts):
    return run_in_child(read_tokenizer, path, texts, [])


@pytest.mark.parametrize(
    ("steps", "ignore_merges", "name"),
    [
        ([GPT2], False, "gpt-2"),
        ([r"\p{N}", GPT2], False, "smollm"),
        ([QWEN2], False, "qwen2"),
        ([LLAMA3], True, "llama-bpe"),
        ([LLAMA3], False, "dbrx"),
    ],
)
def test_the_trial_finds_the_pre_tokenizer(steps, ignore_merges, name, tmp_path):
    tokenizer = byte_level(*steps, ignore_merges=ignore_merges)
    path = tokenizer_file(tokenizer, tmp_path)

    assert read_header(path).metadata["tokenizer.ggml.pre"] == name
    assert read(path, fresh_texts()).ids == splitting.real_ids(tokenizer, fresh_texts())


def test_llama_cpp_knows_every_name_that_is_tried(tokenizer, tmp_path):
    vocabulary = read_vocabulary(tokenizer, config_of("llama"), len(tokenizer))
    vocabulary.write_alone(tmp_path / "vocabulary.gguf")
    (candidates,) = splitting._candidates(vocabulary)
    results = run_in_child(try_splittings, tmp_path / "vocabulary.gguf", candidates, ["a b"], [])
    assert len(results) == len(candidates)


@pytest.mark.parametrize("opening", ["each", "none"])
def test_sentencepiece_exports_exactly(opening, pieces, tmp_path, exported):
    tokenizer = from_pieces(pieces, opening)
    path = exported(save(tmp_path / "model", random_model("llama", len(tokenizer)), tokenizer))

    assert read_header(path).metadata["tokenizer.ggml.model"] == "llama"
    reading = read(path, fresh_texts())
    assert reading.ids == splitting.real_ids(tokenizer, fresh_texts())
    assert reading.added_bos == 1
    assert reading.end_tokens == set(tokenizer.convert_tokens_to_ids(["</s>", "<end_of_turn>"]))
    if opening == "each":
        own = sentencepiece.SentencePieceProcessor(str(pieces / "tokenizer.model"))
        assert reading.ids == own.encode(fresh_texts())


def test_an_opening_space_that_llama_cpp_lacks_is_announced(pieces, tmp_path):
    tokenizer = from_pieces(pieces, "first")
    path = tokenizer_file(tokenizer, tmp_path)
    assert read_header(path).metadata["tokenizer.ggml.model"] == "llama"
    assert "spaces that open a text" in verify_tokenizer(path, tokenizer, len(tokenizer))


def test_an_opening_space_never_changes_a_prompt(pieces, tmp_path):
    template = "Question: {{ messages[0].content }}</s>Answer:"
    tokenizer = from_pieces(pieces, "first", template)
    path = tokenizer_file(tokenizer, tmp_path)
    assert read_header(path).metadata[splitting.PREPEND_SCHEME] == "first"
    assert verify_tokenizer(path, tokenizer, len(tokenizer)) is None

    with pytest.raises(ExportError, match="pre-tokenizers"):
        tokenizer_file(from_pieces(pieces, "always", " " + template), tmp_path)


def test_added_runs_of_spaces_match_and_read_back_as_spaces(pieces, tmp_path):
    for normalized in (False, True):
        tokenizer = from_pieces(pieces, "none")
        tokenizer.add_tokens([AddedToken("▁▁", normalized=normalized)])
        path = tokenizer_file(tokenizer, tmp_path)
        texts = ["a  b", "x   the     y"]
        assert read(path, texts).ids == splitting.real_ids(tokenizer, texts)


def test_added_tokens_in_a_padded_vocabulary(tokenizer, tmp_path, exported):
    tokenizer.add_tokens(["<tool_call>", "naïve ÿ"])
    tokenizer.add_special_tokens({"extra_special_tokens": ["<|stop here|>"]})
    tokenizer.chat_template = tokenizer.chat_template.replace("<|im_end|>", "<|stop here|>")
    size = len(tokenizer) + 61
    path = exported(save(tmp_path / "model", random_model("qwen2", size), tokenizer))

    first = len(tokenizer) - 3
    reading = read(path, ["<tool_call>naïve ÿ<|stop here|>"])
    assert (reading.size, reading.ids) == (size, [[first, first + 1, first + 2]])
    assert first + 2 in reading.end_tokens
    kinds = read_header(path).metadata["tokenizer.ggml.token_type"].read()
    assert kinds[first : first + 4] == [4, 4, 3, 5]  # a server shows the first two in replies


def test_only_spare_tokens_may_lack_an_embedding(tokenizer, tmp_path, exported):
    folder = save(tmp_path / "model", random_model("llama", len(tokenizer)), tokenizer)
    tokenizer.add_special_tokens({"extra_special_tokens": ["<image_soft_token>"]})
    assert read(exported(folder, tokenizer), []).size == len(tokenizer) - 1

    tokenizer.chat_template += "<image_soft_token>"
    with pytest.raises(ExportError, match="resize_token_embeddings"):
        exported(folder, tokenizer)


def test_a_tokenizer_with_no_bos_ends_on_no_ordinary_token(tmp_path):
    tokenizer = byte_level(GPT2)
    reading = read(tokenizer_file(tokenizer, tmp_path), [])
    assert reading.added_bos is None
    assert reading.bos_text == "<|endoftext|>"
    assert reading.end_tokens == {0, 2}


def test_a_vocabulary_of_bytes_alone_exports():
    alphabet = ["<|endoftext|>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    backend = Tokenizer(models.BPE({token: id for id, token in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|endoftext|>")
    check_exportable(config_of("llama"), tokenizer, QuantizingConfig())  # llama.cpp loads it


def lowercasing():
    tokenizer = byte_level(GPT2)
    tokenizer.backend_tokenizer.normalizer = normalizers.Lowercase()
    return tokenizer


def endless():
    tokenizer = byte_level(GPT2)
    tokenizer.eos_token = tokenizer.chat_template = None
    return tokenizer


def word_piece():
    backend = Tokenizer(models.WordPiece({"[UNK]": 0, "a": 1}))
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="[UNK]")


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lowercasing, "pre-tokenizers.*in llama.cpp"),
        (endless, "eos_token"),
    ],
)
def test_other_tokenizers_are_refused_before_training(make, cause):
    with pytest.raises(ExportError, match=f"{cause}.*gguf_eval=none"):
        check_exportable(config_of("llama"), make(), QuantizingConfig())


def test_another_kind_of_tokenizer_is_left_to_the_converter():
    assert not check_exportable(config_of("llama"), word_piece(), QuantizingConfig())


def stripping(tokenizer, *names):
    tokenizer.add_tokens(
        [AddedToken(x, rstrip=True, normalized=False, special=True) for x in names]
    )
    return tokenizer


def test_phi_3s_tokens_swallow_the_space_after_them(pieces, capsys):
    turns = "{% for m in messages %}<|user|>\n{{ m.content }}<|end|>\n{% endfor %}"
    tokenizer = from_pieces(pieces, "each", turns)
    stripping(tokenizer, "</s>", "<start_of_turn>", "<end_of_turn>", "<|user|>", "<|end|>")
    tokenizer.add_tokens(["<|endoftext|>"], special_tokens=True)
    assert check_exportable(config_of("phi3"), tokenizer, QuantizingConfig())
    assert "own way" not in capsys.readouterr().err


def test_other_tokens_that_swallow_space_pass_if_no_prompt_has_any(capsys):
    tokenizer = stripping(tiny_tokenizer(), "<|user|>")
    tokenizer.chat_template = "{% for m in messages %}<|user|>{{ m.content }}<|im_end|>{% endfor %}"
    assert check_exportable(config_of("phi3"), tokenizer, QuantizingConfig())
    assert "touch a token" in capsys.readouterr().err
    tokenizer.chat_template = tokenizer.chat_template.replace("<|user|>", "<|user|> ")
    with pytest.raises(ExportError, match="splits text"):
        check_exportable(config_of("phi3"), tokenizer, QuantizingConfig())
