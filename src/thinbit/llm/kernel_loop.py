from thinbit.llm.llama import Llama
from thinbit.llm.request import Request


def refusal(llama: Llama, *, fp8_cache: bool) -> str | None:
    return "needs a GPU"


class KernelLoop:
    def release(self) -> None: ...
    def run(self, llama: Llama, request: Request, *, fp8_cache: bool) -> tuple[str, ...]:
        return ()
