"""The facts about a call that decide which CUDA kernel is compiled for it. device/variant.cuh reads them."""

from dataclasses import dataclass

import torch

from tilewright.ops.attention.call import AttentionCall
from tilewright.ops.attention.score import cuda as score_cuda
from tilewright.ops.attention.score.program import Code, Program
from tilewright.ops.cache import layout

# As the device code names them.
_ELEMENTS = {torch.float16: "Float16", torch.bfloat16: "BFloat16"}


@dataclass(frozen=True)
class Variant:
    """What a CUDA kernel is compiled for, apart from its config. No length is part of it."""

    dtype: torch.dtype
    qk_dim: int
    v_dim: int
    causal: bool = False
    windowed: bool = False
    ragged: bool = False
    page_size: int = 0
    split: bool = False
    sinks: bool = False
    dropout: bool = False
    code: Code | None = None  # of its score and mask functions
    exact: bool = False  # the hardware's tanh is finer than the output's half precision, but not than the log-sum-exp
    sparse: bool = False

    @classmethod
    def of(cls, call: AttentionCall, splits: int = 1, learned: int = 0) -> "Variant":
        code = Program.of(call, learned).code if call.has_functions else None
        return cls(
            dtype=call.q.dtype,
            qk_dim=call.q.shape[-1],
            v_dim=call.v.shape[-1],
            causal=call.right is not None,
            windowed=call.left is not None,
            ragged=call.ragged,
            page_size=layout.page_size(call.k, call.block_table),
            split=splits > 1,
            sinks=call.sinks is not None,
            dropout=call.dropout > 0,
            code=code,
            exact=code is not None
            and call.return_lse
            and call.exact_lse
            and any(node.name == "tanh" for node in code.nodes),
            sparse=call.sparse,
        )

    @property
    def functions(self) -> str:
        """Their CUDA source."""
        return "" if self.code is None else score_cuda.source(self.code)

    @property
    def changes_scores(self) -> bool:
        return self.code is not None and self.code.changed is not None

    @property
    def changes_slope(self) -> bool:
        return self.code is not None and self.code.slope is not None

    @property
    def learns(self) -> bool:
        return self.code is not None and bool(self.code.gradients)

    def defines(self, **config: object) -> dict[str, object]:
        fields = {name: value for name, value in vars(self).items() if name not in ("dtype", "code")}
        fields |= {"element": _ELEMENTS[self.dtype]}
        return {f"CONFIG_{name.upper()}": value for name, value in (fields | config).items()}
