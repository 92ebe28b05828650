"""The Hydra entry point: `python -m cogexp.train [-m] OVERRIDES`."""

import signal
import sys

import yaml

from cogexp.core import console
from cogexp.core.errors import CogexpError, ConfigError, disk_trouble
from cogexp.core.libraries import quieten
from cogexp.launch.job import interrupted
from cogexp.launch.start import launch


def main() -> int:
    quieten()
    console.survive_any_encoding()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # clean up as for Ctrl-C
    try:
        launch(sys.argv[1:])
    except KeyboardInterrupt as error:
        console.say(interrupted(error))
        return 130
    except (CogexpError, OSError, yaml.YAMLError) as error:
        console.fail(str(disk_trouble(error) or error))
        return 2 if isinstance(error, ConfigError | yaml.YAMLError) else 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
