"""The shard: one copy of a model behind a gRPC endpoint."""

import os

# Between ops, torch's threads would spin for milliseconds, on cores that others may need.
# OpenMP reads this when torch is imported.
if "OMP_WAIT_POLICY" not in os.environ:
    os.environ.setdefault("GOMP_SPINCOUNT", "3000")
