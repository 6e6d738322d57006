"""`text-generation-launcher`: TGI's name for `shardline serve`."""

import sys

from shardline import cli


def main() -> int:
    if sys.argv[1:2] != ["serve"]:  # SageMaker passes that word itself
        sys.argv.insert(1, "serve")
    return cli.main()
