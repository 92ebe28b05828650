"""What another model was paid to say."""

from collections.abc import Mapping
from typing import Any

from filelock import FileLock

from cogexp.core import console
from cogexp.core.files import read_json, write_json
from cogexp.core.store import Store, fingerprint, lock_for


class StoredReplies:
    """A file for each question, so that a run that stops keeps all that it has paid for."""

    def __init__(self, store: Store, stage: str, inputs: Mapping[str, Any]) -> None:
        """`inputs` tell the model from any other."""
        self._folder = store.work_folder(stage, inputs)

    def get(self, question: Any) -> Any:
        """None where it has yet to be asked."""
        if not (path := self._folder / fingerprint(question)).exists():
            return None
        try:
            return read_json(path)
        except ValueError:
            console.warn(f"{path} was changed or damaged, so it is asked again.")
            path.unlink()
            return None

    def put(self, question: Any, reply: Any) -> None:
        write_json(self._folder / fingerprint(question), reply)

    def lock(self) -> FileLock:
        """Hold it while asking, or jobs that run side by side would each pay."""
        return lock_for(self._folder)
