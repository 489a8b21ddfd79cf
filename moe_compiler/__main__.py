import sys

from .offline.command import main

sys.exit(main())
