"""An export that is whole, and yet wrong."""

from cogexp.errors import ExportError


class Mismatch(ExportError):
    """llama.cpp reads the file as something other than the model."""

    def __init__(self, check: str, evidence: str, remedy: str) -> None:
        super().__init__(
            f"The GGUF export differs from the model in its {check}: {evidence}. {remedy}"
        )
        self.check = check
