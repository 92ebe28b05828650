from cogexp.core.config.shipping import QuantizingConfig
from cogexp.core.store import Store
from cogexp.making.export.stage import export
from cogexp.runtime.llama.child import run_in_child
from cogexp.runtime.llama.header import read_shards
from cogexp.runtime.llama.jobs import llama_backends
from cogexp.runtime.llama.model import ALL, free_gpu_bytes, layers_that_fit
from tests.tiny import tiny_tokenizer


def test_layers_are_offloaded_for_as_long_as_they_and_their_cache_fit(tiny_llama, tmp_path):
    shards = read_shards(export(tiny_llama, "tiny", QuantizingConfig(), Store(tmp_path)).path)
    output = len(tiny_tokenizer()) * (256 * 2 + 8 * 4)
    layer = 6 * 256 * 256 * 2 + 2 * 256 * 4 + 1000 * 2 * 128 * 2  # matrices, norms, keys and values
    room = [output - 1, output, output + layer, output + 2 * layer - 1, output + 2 * layer]
    assert [layers_that_fit(shards, 1000, 8, [2**30 + x]) for x in room] == [0, 1, 2, 2, ALL]


def test_gpus_are_found_only_by_a_build_that_has_them():
    has_gpu = bool(set(llama_backends()) - {"cpu", "blas"})
    assert bool(run_in_child(free_gpu_bytes)) is has_gpu
