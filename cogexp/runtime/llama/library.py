"""llama.cpp's C interface, ready for use. Import this only in a child process."""

import os

import llama_cpp

from cogexp.runtime.llama.child import ERROR_MARK, WARNING_MARK, first_error

# ggml_log_level. The bindings' own table of these is out of date.
_WARNING, _ERROR = 3, 4

_errors: list[str] = []


@llama_cpp.llama_log_callback
def _log(level: int, text: bytes, _: object) -> None:
    if level in (_WARNING, _ERROR):
        line = (ERROR_MARK if level == _ERROR else WARNING_MARK) + text.decode(errors="replace")
        if level == _ERROR:
            _errors.append(line)
        text = b"\n" + line.encode()  # a row of progress dots may be under way
    os.write(2, text)


def new_error() -> str:
    """The first error that llama.cpp has logged since the last call of this."""
    reason = first_error("\n".join(_errors))
    _errors.clear()
    return reason


llama_cpp.llama_log_set(_log, None)
llama_cpp.llama_backend_init()

lib = llama_cpp
