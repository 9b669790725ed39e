"""The server's options. The command line reads their defaults, so this imports nothing heavy."""

from dataclasses import dataclass, field

from thinbit.errors import ThinbitError


@dataclass(frozen=True, kw_only=True)
class Settings:
    host: str = "127.0.0.1"
    port: int = 8000
    """0 takes a free one."""
    api_key: str | None = field(default=None, repr=False)
    max_body: int = 8_000_000
    """In bytes."""
    max_prompt_tokens: int | None = None
    """None leaves it to the context."""
    max_queue: int = 1024
    """Sequences that run or wait. A request has one for each prompt and choice."""
    max_running: int | None = None
    cache_tokens: int | None = None
    drain_seconds: float = 30.0

    def __post_init__(self) -> None:
        # Either is what an unset shell variable gives, and would open the server to everybody.
        if self.api_key is not None and (not self.api_key or self.api_key != self.api_key.strip()):
            raise ThinbitError("`api_key`: is empty, or has white space around it. Give a key, or leave it out.")
        if not self.host.strip():
            raise ThinbitError("`host`: is empty. Give an address, such as 127.0.0.1.")
