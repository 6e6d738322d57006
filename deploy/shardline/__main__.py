"""`python -m shardline`."""

import sys

from shardline.cli import main

sys.exit(main())
