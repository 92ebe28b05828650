# Compiles only the part of llama-cpp-python that cogexp loads: libllama and ggml.
#
#   CMAKE_ARGS="-DCMAKE_PROJECT_llama_cpp_INCLUDE=$PWD/scripts/llama.cmake" pip install .

# The library for images and sound.
set(LLAVA_BUILD OFF)
# What llama.cpp's programs share, with an HTTP client. No -D option leaves it out, since
# llama-cpp-python forces it into CMake's cache, but a plain variable hides the cached one.
set(LLAMA_BUILD_COMMON OFF)

function(cogexp_trim_targets)
    set_target_properties(vendor-hash PROPERTIES EXCLUDE_FROM_ALL ON)
    # Most of libllama's files are short, and take longer over their headers than over their code.
    set_target_properties(llama PROPERTIES UNITY_BUILD_BATCH_SIZE 48)
    target_precompile_headers(llama PRIVATE
        <algorithm> <array> <cmath> <functional> <map> <memory> <set> <sstream> <stdexcept>
        <string> <unordered_map> <unordered_set> <vector>
    )
    # These run once for each model, and would take over a quarter of the build.
    set(cold llama-model.cpp llama-model-loader.cpp llama-quant.cpp unicode-data.cpp)
    list(TRANSFORM cold PREPEND vendor/llama.cpp/src/)
    set_source_files_properties(${cold} TARGET_DIRECTORY llama PROPERTIES
        COMPILE_OPTIONS -O1 SKIP_PRECOMPILE_HEADERS ON
    )
endfunction()
# This file is read before the targets exist.
cmake_language(DEFER CALL cogexp_trim_targets)
