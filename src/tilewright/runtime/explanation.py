"""Says which kernel and config a call would take, and why, without making it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tilewright.runtime.registration import intercept


@dataclass(frozen=True)
class Explanation:
    kernel: str
    config: Any  # None if the kernel has nothing to choose
    reasons: tuple[str, ...]

    def __str__(self) -> str:
        heading = self.kernel if self.config is None else f"{self.kernel}, with {self.config}"
        return "\n".join([heading, *(f"  - {reason}" for reason in self.reasons)])


def explain(op: Callable[..., Any], /, *arguments: Any, **options: Any) -> Explanation:
    """For `op(*arguments, **options)`. The arguments are checked, but the op is not run."""
    operator, operator_arguments = intercept(op, *arguments, **options)
    first = operator_arguments[0]
    if not operator.takes_kernel(first):
        return Explanation("reference", None, (f"the tensors are on {first.device}, where plain PyTorch serves them",))
    implementation: Any = operator.implementation(first)
    if not hasattr(implementation, "explain"):
        return Explanation(operator.name, None, ("it is this op's only kernel, and has one config",))
    return implementation.explain(implementation.describe(*operator_arguments))
