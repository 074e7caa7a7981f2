"""What depends on `args.worker`. These are the answers for GPUs; a plugin's worker overrides them
in its own subclass of `Settings`."""

from typing import TYPE_CHECKING, Any, ClassVar

from app.util.clock import Clock

if TYPE_CHECKING:
    from app.protocol.conversation import Request
    from app.protocol.messages import Generation


class Worker:
    needs_gpus: ClassVar[bool] = True
    notice: ClassVar[str] = ""  # a warning for the operator, at every start

    @property
    def clock(self) -> Clock:
        """The time in which the worker's steps pass."""
        return Clock()

    @property
    def modelled_gpu(self) -> str:
        """The GPU whose speed the worker imitates, if it does."""
        return ""

    def engine_arguments(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """The last word on vLLM's arguments, as JSON values. It comes before vLLM is imported."""
        return arguments

    def worker_environment(self) -> dict[str, str]:
        """Variables for the actors of vLLM's Ray executor."""
        # Ray would give each one thread to load its weights. With the second variable, vLLM goes
        # back to one thread for serving, as it does under its own executor.
        return {"OMP_NUM_THREADS": "4", "VLLM_OMP_NUM_THREADS_SET_BY_VLLM": "1"}

    def nixl_environment(self, host: str) -> dict[str, str]:
        return {}

    def adapt_generation(
        self, request: "Request", constraints: Any, generation: "Generation"
    ) -> None:
        """The Renderer's last step."""
