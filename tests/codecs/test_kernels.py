"""Every fused kernel against the plain torch reference."""

import importlib.util
import os
import platform
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from paceline.codecs import BLOCK
from paceline.codecs.codec import CODECS, Reference, for_cuda, select_kernels
from paceline.codecs.cpu import CpuKernels
from paceline.codecs.vectors import Processor
from tests.codecs.cases import awkward, bits, check_against_reference, decoded, gaussian, merged, spoiled

every_codec = pytest.mark.parametrize("codec", CODECS.values(), ids=CODECS)
with_triton = pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs Triton")
without_a_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="the card itself is tested")
CPU = torch.device("cpu")


def every_kind_of_block():
    return torch.cat([awkward(), spoiled(), gaussian(40)])


@every_codec
def test_cpu_kernels_match_the_reference(codec):
    kernels = select_kernels(codec.format, CPU)
    assert isinstance(kernels, CpuKernels) or codec.name == "fp16"
    check_against_reference(codec, kernels, every_kind_of_block())


@pytest.mark.parametrize("name", ["bf16", "fp16"])
def test_sixteen_bits_round_as_torch_does_at_and_around_every_tie(name):
    codec = CODECS[name]
    upper = torch.arange(-(2**15), 2**15, dtype=torch.int32)[:, None] << 16
    lower = torch.tensor([0, 0xFFF, 0x1000, 0x1001, 0x3000, 0x7FFF, 0x8000, 0x8001, 0xFFFF], dtype=torch.int32)
    values = (upper | lower).view(torch.float32).flatten()
    assert torch.equal(
        bits(decoded(codec, merged(codec, [], values)[0])[0]), bits(values.to(codec.format.dtype).float())
    )


@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs an x86 CPU")
@pytest.mark.parametrize("name", ["bf16", "int8", "2bit"])
def test_the_oldest_x86_computes_the_same_bits(name):
    codec, values = CODECS[name], every_kind_of_block()
    oldest = CpuKernels(codec.format, Processor(Processor.of_this_machine().triple, "x86-64"))
    message, _ = merged(codec, [], values)
    outcomes = []
    for kernels in (codec, oldest):
        summed, residual = merged(codec, [message], values, values / 9, kernels=kernels)
        outcomes.append(
            [summed, bits(decoded(codec, summed, kernels)[0]), None if residual is None else bits(residual)]
        )
    torch.testing.assert_close(*outcomes, rtol=0, atol=0)


def test_a_cpu_without_fp16_instructions_uses_torch(monkeypatch):
    monkeypatch.setattr(Processor, "of_this_machine", lambda: Processor("x86_64-linux-gnu", "x86-64", "+sse2,-f16c"))
    assert isinstance(select_kernels(CODECS["fp16"].format, CPU), Reference)


@every_codec
def test_flushing_denormals_does_not_change_what_is_decoded(codec):
    message, _ = merged(codec, [], every_kind_of_block())
    expected = bits(decoded(codec, message)[0])
    try:
        torch.set_flush_denormal(True)
        actual, _ = decoded(codec, message)
    finally:
        torch.set_flush_denormal(False)
    assert torch.equal(bits(actual), expected)


@with_triton
@pytest.mark.slow
def test_triton_kernels_match_the_reference_when_interpreted():
    # Triton reads the variable as it is imported, so this takes a process of its own.
    script = """
import torch
from paceline.codecs import BLOCK, cuda
from paceline.codecs.codec import CODECS, for_cuda
from tests.codecs.cases import awkward, check_against_reference, spoiled
cuda._ROWS = cuda.tl.constexpr(256)  # The interpreter is slow for each program, but not for each row.
values = torch.cat([awkward().view(-1, BLOCK)[::2].flatten(), spoiled()])
for codec in CODECS.values():
    kernels = for_cuda(codec.format, torch.device("cpu"))
    assert isinstance(kernels, cuda.CudaKernels)
    check_against_reference(codec, kernels, values)
"""
    environment = os.environ | {
        "TRITON_INTERPRET": "1",
        "OMP_NUM_THREADS": "1",
        "PYTHONPATH": os.pathsep.join(sys.path),
    }
    subprocess.run([sys.executable, "-W", "ignore::RuntimeWarning", "-c", script], env=environment, check=True)


@with_triton
@without_a_gpu
@every_codec
@pytest.mark.parametrize("architecture", [75, 80, 90, 120])
@pytest.mark.slow
def test_triton_kernels_compile_for_nvidias_cards(codec, architecture, tmp_path, monkeypatch):
    import triton
    from triton.backends.compiler import GPUTarget

    from paceline.codecs import cuda

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    kernels = cuda.CudaKernels(codec.format, CPU)
    types = {"message": "*u8", "parts": "*u8", "num_parts": "i32", "blocks": "i32"}
    merging = kernels.layout | kernels.scaling | ({} if codec.keeps_residual else {"residual": None})
    for kernel, constants in ((cuda.merge_kernel, merging), (cuda.decode_kernel, kernels.layout)):
        signature = {name: "constexpr" if name in constants else types.get(name, "*fp32") for name in kernel.arg_names}
        source = triton.compiler.ASTSource(kernel, signature, constants)
        code = triton.compile(source, GPUTarget("cuda", architecture, 32), {"enable_fp_fusion": False}).asm
        assert code["cubin"]
        # Any of these would make a GPU's bits differ from a CPU's.
        assert not [word for word in (".ftz", ".approx", "div.full", "fma.") if word in code["ptx"]]


@without_a_gpu
def test_where_triton_cannot_run_torch_does_and_says_so_once(caplog, monkeypatch):
    monkeypatch.setattr("paceline.codecs.codec._warned_devices", set())
    assert all(isinstance(for_cuda(codec.format, CPU), Reference) for codec in CODECS.values())
    (message,) = caplog.messages
    assert "plain torch" in message and "C compiler" in message


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@every_codec
def test_a_gpu_matches_the_cpu_and_its_host_never_waits(codec):
    from paceline.codecs.cuda import CudaKernels

    device = torch.device("cuda", 0)
    for kernels in (CudaKernels(codec.format, device), Reference(codec.format)):
        check_against_reference(codec, kernels, every_kind_of_block(), device)
    values, one = gaussian(3).to(device), torch.ones((), device=device)
    message = torch.empty(len(values) // BLOCK * codec.block_bytes, dtype=torch.uint8, device=device)
    codec.prepare(device)
    try:
        torch.cuda.set_sync_debug_mode("error")
        codec.encode(values, torch.zeros_like(values) if codec.keeps_residual else None, one, message)
        codec.decode(message, values, one)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.equal(values.cpu(), decoded(codec, message.cpu())[0])


def test_the_compiler_leaves_little_in_memory_and_still_works():
    for codec in CODECS["int8"], CODECS["2bit"]:
        check_against_reference(codec, select_kernels(codec.format, torch.device("cpu")), gaussian(2))
        mappings = Path("/proc/self/smaps").read_text().split("libllvmlite")[1:]
        assert 0 < sum(int(mapping.split("Rss:")[1].split()[0]) for mapping in mappings) < 10_000
