"""Shows a kernel that writes outside its results, or into its inputs."""

from contextlib import ExitStack, contextmanager
from unittest import mock

import torch

from tilewright.runtime import prepared

MARGIN = 4096  # elements on each side; a multiple of every alignment
# Every way in which an op allocates what a kernel of ours then writes.
EMPTY = [(torch.Tensor, "new_empty"), (prepared, "_empty_on_gpu"), (prepared, "_empty_strided")]
ALLOCATORS = [*EMPTY, (torch.Tensor, "new_zeros"), (torch, "zeros_like"), (torch, "full_like")]


class Guards:
    def __init__(self):
        self._watched = []  # (a buffer, its copy, the view of it that may be written)
        self.inputs = []

    def house(self, values, strides, offset, device, written):
        """Floats lie among NaN, so that a stray read shows in the result even when it is multiplied by zero."""
        span = sum((size - 1) * stride for size, stride in zip(values.shape, strides, strict=True) if size) + 1
        poison = torch.nan if values.is_floating_point() else 111
        buffer = torch.full((offset + span + 2 * MARGIN,), poison, dtype=values.dtype)
        buffer.as_strided(values.shape, strides, MARGIN + offset).copy_(values)
        view = self._watch(buffer.to(device, non_blocking=True), values.shape, strides, MARGIN + offset, written)
        self.inputs.append(_described(view))
        return view

    @contextmanager
    def around_allocations(self):
        with ExitStack() as patches:
            for owner, name in ALLOCATORS:
                patches.enter_context(mock.patch.object(owner, name, self._guarded(getattr(owner, name))))
            yield

    def assert_intact(self):
        """With one wait for the device, which is slow when many processes share it."""
        changed = []
        for buffer, before, written in self._watched:
            if written is not None:
                before.as_strided(written.shape, written.stride(), written.storage_offset()).copy_(written.detach())
            changed.append((buffer.view(torch.uint8) != before.view(torch.uint8)).any())
        changed = [flag.to("cpu", non_blocking=True) for flag in changed]
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        for flag, (buffer, _, written) in zip(changed, self._watched, strict=True):
            what = f"a {buffer.dtype} input" if written is None else f"the memory around {_described(written)}"
            assert not flag, f"{what} was written"

    def _guarded(self, allocate):
        def guarded(*arguments, **options):
            tensor = allocate(*arguments, **options)
            if not tensor.numel():  # Triton's interpreter makes these, and points them at other memory
                return tensor
            # Not NaN, which a stray store might well hold.
            buffer = torch.full((tensor.numel() + 2 * MARGIN,), 77, dtype=tensor.dtype, device=tensor.device)
            return self._watch(buffer, tensor.shape, tensor.stride(), MARGIN, written=True).copy_(tensor)

        return guarded

    def _watch(self, buffer, shape, strides, offset, written):
        """To autograd the result is no view, as a new tensor would be none."""
        view = torch.empty(0, dtype=buffer.dtype, device=buffer.device)
        view.set_(buffer.untyped_storage(), offset, shape, strides)
        self._watched.append((buffer, buffer.clone(), view if written else None))
        return view


def _described(tensor):
    return f"{tensor.dtype} {tuple(tensor.shape)} with strides {tensor.stride()}"
