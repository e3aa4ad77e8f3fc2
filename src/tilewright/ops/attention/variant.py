"""What a CUDA attention kernel is compiled for, apart from its config. No length is part of it."""

from dataclasses import dataclass
from typing import Literal

import torch

from tilewright.ops.attention.call import Call
from tilewright.ops.cache import layout

# As the device code names them.
ELEMENTS = {torch.float16: "Float16", torch.bfloat16: "BFloat16", torch.float32: "Float32", torch.bool: "Boolean"}


@dataclass(frozen=True)
class Variant:
    """variant.cuh says what each field means."""

    dtype: torch.dtype
    qk_dim: int
    v_dim: int
    causal: bool = False
    windowed: bool = False
    ragged: bool = False
    page_size: int = 0
    split: bool = False
    softcap: Literal["NONE", "FAST", "EXACT"] = "NONE"
    alibi: bool = False
    sinks: bool = False
    mask: torch.dtype | None = None

    @classmethod
    def of(cls, call: Call, splits: int = 1) -> "Variant":
        return cls(
            call.q.dtype,
            call.q.shape[3],
            call.v.shape[3],
            causal=call.right is not None,
            windowed=call.left is not None,
            ragged=call.ragged,
            page_size=layout.page_size(call.k, call.block_table),
            split=splits > 1,
            # The hardware's tanh is finer than the output's half precision, but not than the float32 log-sum-exp.
            softcap="NONE" if call.softcap is None else "EXACT" if call.return_lse else "FAST",
            alibi=call.alibi_slopes is not None,
            sinks=call.sinks is not None,
            mask=None if call.mask is None else call.mask.dtype,
        )

    @property
    def changes_scores(self) -> bool:
        return self.softcap != "NONE" or self.alibi or self.mask is not None

    def defines(self, **config: object) -> dict[str, object]:
        fields = {name: value for name, value in vars(self).items() if name not in ("dtype", "mask")}
        fields |= {"element": ELEMENTS[self.dtype], "mask_element": ELEMENTS[self.mask or torch.bool]}
        fields |= {"has_mask": self.mask is not None}
        return {f"CONFIG_{name.upper()}": value for name, value in (fields | config).items()}
