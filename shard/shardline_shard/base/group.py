"""The collectives of the ranks that split a model. `ranks/` has them for several processes."""

from torch import Tensor

from shardline_shard.base.errors import Refusal
from shardline_shard.base.plan import Step
from shardline_shard.base.tensor_parallel import WHOLE
from shardline_shard.base.versions import Drop, Load, Loaded


class Group:
    """A group of one, whose collectives have nothing to do."""

    share = WHOLE
    is_recordable = False  # whether a device can record the collectives along with its own ops

    def announce(self, step: Step | Load | Drop) -> None:
        """Hand an order from rank 0 to the others."""

    def answers_to(self, order: Load) -> list[Loaded]:
        """Rank 0 waits for each of the others'. Steps go on meanwhile."""
        return []

    def all_reduce(self, x: Tensor, is_exact: bool = False) -> Tensor:
        """The sum over the ranks, the same on each. In the model's dtype, unless it `is_exact`."""
        return x

    def broadcast(self, x: Tensor) -> Tensor:
        """Rank 0's, on each."""
        return x

    def gather(self, x: Tensor) -> Tensor:
        """On rank 0, each rank's columns side by side. The others get their own."""
        return x

    def exchange(self, number: int) -> list[int]:
        """Each rank's number, once all have come this far."""
        return [number]

    def require_agreement(self, number: int, what: str) -> None:
        first, *others = self.exchange(number)
        for rank, other in enumerate(others, 1):
            if other != first and self.share.rank == 0:
                raise Refusal(f"Rank {rank} has another {what} than rank 0. Make all hosts alike.")
        self.exchange(0)  # nobody goes on without rank 0's word
