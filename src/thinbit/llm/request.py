"""What every decoding loop is given."""

from collections.abc import Callable, Collection
from dataclasses import dataclass

from thinbit.llm.sampling import Sampling


@dataclass(frozen=True, kw_only=True)
class Request:
    prompts: list[list[int]]
    new_tokens: int
    """At least one."""
    sampling: Sampling
    stop: Collection[int] = ()
    """A loop need not look at them: `emit` does."""
    emit: Callable[[list[int]], bool]
    """Takes each step's token for every prompt, and says whether to go on."""

    @property
    def length(self) -> int:
        """Of the longest sequence, when it is done."""
        return max(map(len, self.prompts)) + self.new_tokens
