"""The two ways in which an export fails, besides damaged input."""

from cogexp.errors import ExportError


class Unsupported(ExportError):
    """cogexp's own writer cannot state this model in GGUF. Known before any training."""

    def __init__(self, reason: str) -> None:
        super().__init__(
            f"This model cannot be exported to GGUF: {reason}. Pass gguf_eval=none to train "
            "without exporting, or gguf_eval.converter=PATH/convert_hf_to_gguf.py to try "
            "llama.cpp's converter."
        )


class Mismatch(ExportError):
    """llama.cpp reads the file as something other than the model."""

    def __init__(self, check: str, evidence: str, remedy: str) -> None:
        super().__init__(
            f"The GGUF export differs from the model in its {check}: {evidence}. {remedy}"
        )
        self.check = check
