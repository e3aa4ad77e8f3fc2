"""Chooses the kernel and the config for an attention call, and prepares its launch."""

import hashlib
from types import ModuleType
from typing import Any

from torch import Tensor

from tilewright.ops.attention import api, cuda, reference, widening
from tilewright.ops.attention.call import AttentionCall, Variant
from tilewright.ops.attention.general import launcher as general
from tilewright.ops.attention.hopper import forward as hopper
from tilewright.ops.attention.latent import forward as latent
from tilewright.ops.attention.mma import forward as mma
from tilewright.ops.attention.score import lists
from tilewright.ops.cache import layout
from tilewright.runtime.prepared import Launcher, Prepared, PreparedTunable
from tilewright.runtime.tuning.tunable import Bucket, Config, Explanation, rounded

# The first that has no objection to a call serves it. Each is a module with:
#   NAME, CONFIG              what `explain` calls it, and the class of its configs
#   refusal(call)             why it cannot take the call, even on copies of its tensors
#   drawback(call)            why a later one would be faster
#   copies(call)              the tensors that it cannot read as they lie, by name, each with the copy that it can
#   default_config(call), candidates(call), misfit(call, config), split_count(call, config), prepare(call, config)
BACKENDS: tuple[ModuleType, ...] = (latent, hopper, mma, general)


def best_backend(call: AttentionCall) -> tuple[ModuleType | None, str]:
    """And why not the one before it. None is plain PyTorch."""
    reason = "it is the fastest kernel on this card, and takes all of this call"
    for backend in BACKENDS:
        if backend is not general and (backend is latent) != (call.q.shape[3] == latent.QK_DIM):
            continue  # its objection would tell the reader nothing
        objection = _refusal(backend, call) or backend.drawback(call)
        if objection is None and call.fp8 and backend is not general:
            objection = widening.drawback(call)
        if objection is None:
            return backend, reason
        reason = f"the {backend.NAME} kernel {objection}"
    return None, reason


def _refusal(backend: ModuleType, call: AttentionCall) -> str | None:
    if call.fp8 and not (layout.comes_in_pairs(call.k) and layout.comes_in_pairs(call.v)):
        return "reads an FP8 cache only in aligned pairs of channels"
    reason: str | None = backend.refusal(call)
    return reason


def _backend_of(config: Config) -> ModuleType:
    return next(backend for backend in BACKENDS if isinstance(config, backend.CONFIG))


class Attention(PreparedTunable):
    def __init__(self) -> None:
        super().__init__("attention", lambda *fields: AttentionCall(*fields).checked().normalized())

    def choose(self, call: AttentionCall) -> Config:
        config = api.pinned(call)
        if config is None or call.is_empty or not call.q.is_cuda:
            return super().choose(call)
        backend = _backend_of(config)
        if reason := _refusal(backend, call):
            raise ValueError(f"config pins the {backend.NAME} kernel, which {reason}")
        return config

    def prepare(self, call: AttentionCall, config: Config) -> Launcher:
        if config is None:
            return reference.attention
        if not call.sparse:
            return self._prepare_kernel(call, config)
        blank, with_lists = lists.for_call(call)
        launch = self._prepare_kernel(blank, config)
        return lambda *fields: launch(*with_lists(AttentionCall(*fields)))

    def _prepare_kernel(self, call: AttentionCall, config: Config) -> Launcher:
        backend = _backend_of(config)
        if call.fp8 and backend is not general:
            return widening.prepare(call, lambda wide: self.prepare(wide, config))
        copies = backend.copies(call)
        if not copies:
            return backend.prepare(call, config)
        on_copies = Prepared(lambda *fields: backend.prepare(AttentionCall(*fields), config))

        def launch(*fields: Any) -> list[Tensor]:
            given = AttentionCall(*fields).normalized()
            out, *lse = on_copies(*cuda.copied(given, copies)._replace(scale=given.softmax_scale, k_scale=1.0))
            return [out[..., : given.v.shape[3]].contiguous(), *lse]

        return launch

    def explain(self, call: AttentionCall) -> Explanation:
        config, (best, reason) = self.choose(call), best_backend(call)
        if config is None:
            return Explanation("reference", None, (reason,))
        backend = _backend_of(config)
        if call.config is not None and backend is not general:
            reasons = ["config pins it"]
        else:
            reasons = [reason, self.origin(call)] if backend is best else [self.origin(call)]
        if (splits := backend.split_count(call, config)) > 1:
            reasons.append(f"the queries alone would not fill the card, so the keys are split {splits} ways")
        if call.fp8 and backend is not general:
            reasons.append("it first widens the FP8 keys and values in use into a temporary")
        elif copies := backend.copies(call):
            reasons.append(f"it first copies {', '.join(copies)} into a form that it can read")
        return Explanation(backend.NAME, config, tuple(reasons))

    def bucket(self, call: AttentionCall) -> Bucket:
        best, variant = best_backend(call)[0], Variant.of(call)
        names = "dtype", "qk_dim", "v_dim", "causal", "windowed", "ragged", "page_size", "split", "sinks"
        facts = {name: getattr(variant, name) for name in names} | {
            "softcap": "NONE" if call.softcap is None else "EXACT" if call.return_lse else "FAST",
            "alibi": call.alibi_slopes is not None,
            "mask": None if call.mask is None else call.mask.dtype,
        }
        if variant.dropout and best is not general:  # it matters only to the CUDA kernels' registers
            facts["dropout"] = True
        if call.functions is not None:
            facts["functions"] = hashlib.sha256(call.functions.encode()).hexdigest()[:16]
        return {
            "kernels": best and best.NAME,
            **{name: value if isinstance(value, int) else str(value) for name, value in facts.items()},
            "batch_heads": rounded(call.sequences * call.heads),
            "group": call.group,
            "queries": rounded(call.likely_queries),
            "keys": rounded(call.likely_keys),
            **({"cache": "fp8"} if call.fp8 else {}),
        }

    def default(self, call: AttentionCall) -> Config:
        best, _ = best_backend(call)
        return best and best.default_config(call)

    def candidates(self, call: AttentionCall) -> list[Config]:
        return [config for backend in self._rivals(call) for config in backend.candidates(call)]

    def pruned(self, call: AttentionCall, config: Config) -> str | None:
        return mma.pruned(call, config) if isinstance(config, mma.CONFIG) else _backend_of(config).misfit(call, config)

    def is_legal(self, call: AttentionCall, config: Config) -> bool:
        backend = _backend_of(config)
        return backend in self._rivals(call) and not backend.misfit(call, config)

    def _rivals(self, call: AttentionCall) -> list[ModuleType]:
        best, reason = best_backend(call)
        if best is None:
            raise ValueError(f"this call has no kernel to tune: {reason}")
        return [hopper, mma] if best is hopper else [best]


attention = Attention()
