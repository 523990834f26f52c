import sys

from truetile.cli import main

sys.exit(main())
