"""Runs the commands of docs/tutorial.md, and then the cells of its notebook, in a new folder.

    python scripts/check_tutorial.py [OVERRIDE…]

The overrides go to each training. llama-server must be on PATH.
"""

import json
import os
import re
import shlex
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

DOCS = Path(__file__).resolve().parent.parent / "docs"


def main() -> None:
    overrides, page = sys.argv[1:], (DOCS / "tutorial.md").read_text(encoding="utf-8")
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = str(probe.getsockname()[1])
    commands = "".join(re.findall(r"```sh\n(.*?)```", page, re.DOTALL)).replace("8080", port)
    commands = commands.replace(
        "+experiment=instruct", shlex.join(["+experiment=instruct", *overrides])
    )
    cells = json.loads((DOCS / "tutorial/tutorial.ipynb").read_text(encoding="utf-8"))["cells"]
    code = "\n".join("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code")
    code = code.replace("run(*job", f"run(*job, *{overrides!r}")
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = os.environ | {"PATH": path, "no_proxy": "127.0.0.1"}
    with tempfile.TemporaryDirectory() as folder:
        shutil.copytree(DOCS / "tutorial", Path(folder, "docs/tutorial"))
        tidy = "trap 'kill $(jobs -p) 2>/dev/null || true' EXIT\n"
        for command in (["bash", "-ec", tidy + commands], [sys.executable, "-c", code]):
            subprocess.run(command, cwd=folder, env=environment, check=True)


if __name__ == "__main__":
    main()
