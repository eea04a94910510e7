"""Encodes and decodes messages in a format, with the fastest kernels that a device has."""

import threading
from typing import Protocol

import torch
from torch import Tensor

from paceline import log
from paceline.codecs import BLOCK, SPECS
from paceline.codecs.formats import FORMATS, Cast, Format, Fp16, Scaled, rotate, unrotate

_warned_devices: set[torch.device] = set()
_compiling = threading.Lock()


class Kernels(Protocol):
    """`Codec.merge` and `Codec.decode` for one codec and device, on arguments that are checked and not empty."""

    def merge(
        self, parts: Tensor, own: Tensor | None, residual: Tensor | None, residual_scale: Tensor, out: Tensor
    ) -> None: ...

    def decode(self, message: Tensor, out: Tensor, all_finite: Tensor) -> None: ...


class Codec:
    """Values and residuals are flat float32 tensors of whole blocks. Any number of threads may call a codec at once.

    `residual_scale` and `all_finite` are float32 scalars on the same device, so that a GPU's host never waits.
    """

    def __init__(self, format: Format) -> None:
        self.format = format
        self.name, self.block_bytes = format.name, format.block_bytes
        self.keeps_residual, self.rotates = format.keeps_residual, format.rotates
        self._kernels: dict[torch.device, Kernels] = {}

    def encode(self, values: Tensor, residual: Tensor | None, residual_scale: Tensor, out: Tensor) -> None:
        """Writes a message, and leaves in `residual` what that lacks of `values + residual_scale * residual`.

        A block with an inf or NaN decodes to values that are not finite, and leaves a zero residual.
        """
        self.merge(out.new_empty((0, out.numel())), values, residual, residual_scale, out)

    def merge(
        self, parts: Tensor, own: Tensor | None, residual: Tensor | None, residual_scale: Tensor, out: Tensor
    ) -> None:
        """Encodes the float32 sum of the messages in the rows of `parts`, in order, and of the values `own`."""
        blocks, device = out.numel() // self.block_bytes, out.device
        _check("out", out, torch.uint8, (blocks * self.block_bytes,), device)
        _check("parts", parts, torch.uint8, (len(parts), out.numel()), device)
        _check("residual_scale", residual_scale, torch.float32, (), device)
        if own is not None:
            _check("values", own, torch.float32, (blocks * BLOCK,), device)
        if (residual is not None) != self.keeps_residual:
            raise ValueError(f"{self.name} keeps {'a' if self.keeps_residual else 'no'} residual")
        if residual is not None:
            _check("residual", residual, torch.float32, (blocks * BLOCK,), device)
        if blocks:
            self._kernels_on(device).merge(parts, own, residual, residual_scale, out)

    def decode(self, message: Tensor, out: Tensor, all_finite: Tensor) -> None:
        """Writes the same bits on every machine. Zeroes `all_finite` if any value is not finite."""
        blocks, device = message.numel() // self.block_bytes, message.device
        _check("message", message, torch.uint8, (blocks * self.block_bytes,), device)
        _check("out", out, torch.float32, (blocks * BLOCK,), device)
        _check("all_finite", all_finite, torch.float32, (), device)
        if blocks:
            self._kernels_on(device).decode(message, out, all_finite)

    def prepare(self, device: torch.device | str) -> None:
        """Compiles the kernels now, so that no step pays for it."""
        self._kernels_on(torch.empty(0, device=device).device)

    def _kernels_on(self, device: torch.device) -> Kernels:
        if device not in self._kernels:
            with _compiling:
                if device not in self._kernels:
                    self._kernels[device] = select_kernels(self.format, device)
        return self._kernels[device]


class Reference:
    """The kernels in plain torch. The fused ones are tested against these, and these run where there are none."""

    def __init__(self, format: Format) -> None:
        self.format = format

    @torch.no_grad()
    def merge(
        self, parts: Tensor, own: Tensor | None, residual: Tensor | None, residual_scale: Tensor, out: Tensor
    ) -> None:
        records = out.view(-1, self.format.block_bytes)
        terms = [self.format.dequantise(part.view_as(records)) for part in parts]
        if own is not None:
            terms.append(rotate(own.view(-1, BLOCK)) if self.format.rotates else own.view(-1, BLOCK))
        if residual is not None:
            terms.append(residual_scale * self.format.feedback * residual.view(-1, BLOCK))
        total = sum(terms[1:], terms[0]) if terms else residual_scale.new_zeros(len(records), BLOCK)
        records.copy_(self.format.quantise(total))
        if residual is not None:
            kept = residual_scale * (1 - self.format.feedback) * residual.view(-1, BLOCK)
            error = total - self.format.dequantise(records) + kept
            residual.copy_(error.where(error.isfinite().all(1, keepdim=True), 0).flatten())

    @torch.no_grad()
    def decode(self, message: Tensor, out: Tensor, all_finite: Tensor) -> None:
        blocks = self.format.dequantise(message.view(-1, self.format.block_bytes))
        # The sign of a sum of zeros depends on its order, until zero is added.
        out.copy_((unrotate(blocks) + 0.0 if self.format.rotates else blocks).flatten())
        # Other threads or streams share `all_finite`, so writing back what was read could undo their zero.
        is_finite = out.isfinite().all().view(1)
        if not out.is_cpu:
            all_finite.view(1).scatter_reduce_(0, is_finite.long() * 0, is_finite.to(all_finite.dtype), "amin")
        elif not is_finite:
            all_finite.zero_()


def _check(name: str, tensor: Tensor, dtype: torch.dtype, shape: tuple[int, ...], device: torch.device) -> None:
    # Kernels take bare addresses, so a mistake that passed here would corrupt memory.
    if tensor.dtype != dtype or tensor.shape != shape or tensor.device != device or not tensor.is_contiguous():
        raise ValueError(
            f"{name} must be contiguous {dtype} of shape {shape} on {device}, "
            f"not {tensor.dtype} of shape {tuple(tensor.shape)} and strides {tensor.stride()} on {tensor.device}"
        )
    if tensor.is_cuda and tensor.data_ptr() % 2:
        raise ValueError(f"{name} must start at an even address on a GPU")


def select_kernels(format: Format, device: torch.device) -> Kernels:
    """The compilers are large, so each is imported only when it is needed."""
    if not vars(type(format)).get("fused") or device.type not in ("cpu", "cuda"):
        return Reference(format)
    assert isinstance(format, Cast | Scaled)
    return _for_cpu(format) if device.type == "cpu" else for_cuda(format, device)


def _for_cpu(format: Cast | Scaled) -> Kernels:
    from paceline.codecs.cpu import CpuKernels
    from paceline.codecs.vectors import Processor

    processor = Processor.of_this_machine()
    # Without instructions for fp16, as on some virtual CPUs, LLVM would call a C library that may not be there.
    if isinstance(format, Fp16) and not processor.converts_halves:
        return Reference(format)
    return CpuKernels(format, processor)


def for_cuda(format: Cast | Scaled, device: torch.device) -> Kernels:
    try:
        from paceline.codecs.cuda import CudaKernels

        kernels = CudaKernels(format, device)
        torch.testing.assert_close(_try_out(kernels, format, device), _try_out(Reference(format), format, device))
    except Exception as error:  # Triton has no one error for a missing compiler, header or library, or an old card.
        if device not in _warned_devices:
            _warned_devices.add(device)
            log.warning(
                f"compression on {device} runs in plain torch, which is several times slower, because Triton cannot "
                f"run there ({type(error).__name__}: {error}). Triton needs a C compiler, Python's headers and a GPU "
                "that it supports."
            )
        return Reference(format)
    return kernels


def _try_out(kernels: Kernels, format: Format, device: torch.device) -> list[Tensor]:
    """Runs every form of every kernel, which compiles it. Whole numbers add up alike in any order."""
    values = (torch.arange(5 * BLOCK, device=device) ** 2 % 31 - 15).float()
    residual = torch.zeros_like(values) if format.keeps_residual else None
    one, decoded = values.new_ones(()), torch.empty_like(values)
    messages = values.new_empty((2, 5 * format.block_bytes), dtype=torch.uint8)
    kernels.merge(messages[:0], values, residual, one, messages[0])
    kernels.merge(messages[:1], None, residual, one, messages[1])
    kernels.decode(messages[1], decoded, one)
    return [decoded, one]


CODECS = {name: Codec(FORMATS[name]()) for name in SPECS}
