import sys

from jitkv.cli import main

sys.exit(main())
