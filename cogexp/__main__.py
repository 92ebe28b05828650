import sys

from cogexp.cli import main

sys.exit(main())
