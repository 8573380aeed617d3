import sys

from pyccnn.cli import main

sys.exit(main())
