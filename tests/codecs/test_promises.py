"""What the exchanges rely on, shown on the kernels that they run."""

import hashlib
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from paceline.codecs import BLOCK
from paceline.codecs.codec import CODECS, Codec
from paceline.codecs.formats import Format, Int8, unrotate
from tests.codecs.cases import LARGEST, WITH_FEEDBACK, awkward, decoded, gaussian, in_basis, merged, shapes, spoiled

every_codec = pytest.mark.parametrize("codec", CODECS.values(), ids=CODECS)
with_feedback = pytest.mark.parametrize("codec", [CODECS[name] for name in WITH_FEEDBACK], ids=WITH_FEEDBACK)


def round_trip(codec, values):
    return decoded(codec, merged(codec, [], values)[0])


def feed_back(codec, gradients):
    """The sum of what was decoded, and the last residual."""
    total, residual = 0, None
    for gradient in gradients:
        message, residual = merged(codec, [], gradient, residual)
        total = total + decoded(codec, message)[0].double()
    return total, residual


@pytest.mark.parametrize(
    ("name", "block_bytes", "squared_error"),
    # No four levels do better on a Gaussian than 0.118.
    [("bf16", 512, 3e-6), ("fp16", 512, 5e-8), ("int8", 258, 5e-5), ("int4", 130, 0.0115), ("2bit", 66, 0.122)],
)
def test_size_and_error_on_gaussian_values(name, block_bytes, squared_error):
    values = gaussian(400)
    assert CODECS[name].block_bytes == block_bytes
    assert (round_trip(CODECS[name], values)[0] - values).square().mean() < squared_error


@pytest.mark.parametrize(("name", "squared_error"), [("int4", 0.0115), ("2bit", 0.122)])
def test_turning_makes_heavy_tails_no_harder(name, squared_error):
    values = gaussian(400) ** 3
    assert (round_trip(CODECS[name], values)[0] - values).square().sum() < squared_error * values.square().sum()


@every_codec
@pytest.mark.parametrize("power", [1, 3])
def test_what_arrives_has_the_mean_square_of_what_was_sent(codec, power):
    """Otherwise Adam would take smaller or larger steps."""
    residual = None
    for step in range(20):
        message, residual = merged(codec, [], values := gaussian(400, step) ** power, residual)
    assert float(decoded(codec, message)[0].square().sum() / values.square().sum()) == pytest.approx(1, abs=0.04)


@every_codec
def test_most_of_a_gradient_arrives_at_once(codec):
    values = gaussian(400)
    assert (0.92 if codec.name == "2bit" else 0.99) < round_trip(codec, values)[0] @ values / (values @ values) < 1.01


@every_codec
def test_zeros_decode_to_zeros(codec):
    values, all_finite = round_trip(codec, torch.zeros(2 * BLOCK))
    assert all_finite and not values.view(torch.int32).any()


@with_feedback
def test_the_error_is_shorter_than_any_block(codec):
    values = awkward()
    length = in_basis(codec, values).double().norm(dim=1)
    error = merged(codec, [], values)[1].view(-1, BLOCK).double().norm(dim=1)
    assert (error <= 0.99 * length)[length > 1e-34].all()
    assert (error <= length + 1e-41).all()


@with_feedback
@pytest.mark.parametrize("size", [1e-37, 1, 1e34])
def test_feedback_delivers_a_gradient_that_never_changes(codec, size):
    gradient, steps = shapes().flatten() * size, 300
    total, residual = feed_back(codec, [gradient] * steps)
    missing = (steps * gradient.double() - total).view(-1, BLOCK)
    kept = unrotate(residual.view(-1, BLOCK)) if codec.rotates else residual.view(-1, BLOCK)
    length = gradient.view(-1, BLOCK).double().norm(dim=1)
    assert ((missing - kept).norm(dim=1) < 0.01 * length).all()
    assert (codec.format.feedback * missing.norm(dim=1) < (25 if codec.name == "2bit" else 20) * length + 1e-34).all()


def test_two_bits_on_both_trips_drift_little_in_32_steps():
    codec, residuals, exact, received = CODECS["2bit"], [None] * 4, 0, 0
    for step in range(32):
        own, *others = (gaussian(50, seed=4 * step + worker) for worker in range(4))
        parts, residuals[1:] = zip(*map(merged, [codec] * 3, [[]] * 3, others, residuals[1:]), strict=True)
        message, residuals[0] = merged(codec, parts, own, residuals[0])
        exact, received = exact + own + sum(others), received + decoded(codec, message)[0]
    assert (received - exact).norm() < 0.2 * exact.norm()


@every_codec
def test_an_inf_or_nan_survives_both_trips_and_spoils_nothing_else(codec):
    message, residual = merged(codec, [], spoiled())
    summed, owners_residual = merged(codec, [message], gaussian(7))
    values, all_finite = decoded(codec, summed)
    assert not all_finite
    assert values.view(7, BLOCK).isfinite().all(1).tolist() == [True, False] * 3 + [True]
    for kept in (residual, owners_residual) if codec.keeps_residual else ():
        assert kept.isfinite().all()
        assert kept.view(7, BLOCK).any(1).tolist() == [True, False] * 3 + [True]


@every_codec
def test_a_sum_that_overflows_is_reported(codec):
    values = shapes().flatten() * LARGEST
    message, _ = merged(codec, [], values)
    summed, residual = merged(codec, [message] * 3, values)
    assert not decoded(codec, summed)[1]
    assert residual is None or residual.isfinite().all()


def test_fp16_sums_in_float32_and_overflows_to_inf():
    codec = CODECS["fp16"]
    large, _ = merged(codec, [], torch.full((BLOCK,), 60000.0))
    assert decoded(codec, merged(codec, [large, large], torch.full((BLOCK,), -119999.0))[0])[0].eq(1).all()
    assert decoded(codec, merged(codec, [large, large], None)[0])[0].eq(torch.inf).all()


@every_codec
def test_a_healthy_message_leaves_an_earlier_alarm(codec):
    all_finite = torch.zeros(())
    codec.decode(merged(codec, [], gaussian(1))[0], torch.empty(BLOCK), all_finite)
    assert all_finite == 0


@with_feedback
def test_carry_lets_a_residual_follow_the_loss_scale(codec):
    _, residual = merged(codec, [], gaussian(3))
    steady, halved = (
        merged(codec, [], gaussian(3, seed=1) * residual_scale, residual, residual_scale)
        for residual_scale in (1.0, 0.5)
    )
    assert torch.equal(decoded(codec, steady[0])[0], 2 * decoded(codec, halved[0])[0])
    assert torch.equal(steady[1], 2 * halved[1])


@every_codec
@pytest.mark.parametrize("start, stop", [(0, 0), (1, 2), (3, 6)])
def test_any_run_of_blocks_is_coded_alone_and_in_place(codec, start, stop):
    values = gaussian(7)
    whole, _ = merged(codec, [], values)
    cut, records = slice(start * BLOCK, stop * BLOCK), slice(start * codec.block_bytes, stop * codec.block_bytes)
    message, residual, out = torch.zeros_like(whole), torch.zeros_like(values), torch.zeros_like(values)
    codec.encode(values[cut], residual[cut] if codec.keeps_residual else None, torch.ones(()), message[records])
    codec.decode(message[records], out[cut], torch.ones(()))
    assert torch.equal(message[records], whole[records])
    assert torch.equal(out[cut], decoded(codec, whole)[0][cut])
    message[records], residual[cut], out[cut] = 0, 0, 0
    assert not (message.any() or residual.any() or out.any())


def test_threads_may_share_a_codec_from_its_first_use():
    codec, gradients = Codec(CODECS["2bit"].format), [gaussian(200, seed) for seed in range(8)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda values: round_trip(codec, values)[0], gradients))
    assert all(map(torch.equal, results, (round_trip(codec, values)[0] for values in gradients)))


@pytest.mark.parametrize(
    ("name", "wrong"),
    [
        ("values", torch.zeros(BLOCK)),
        ("values", torch.zeros(2 * BLOCK).double()),
        ("values", torch.zeros(4 * BLOCK)[::2]),
        ("values", torch.zeros(2 * BLOCK, device="meta")),
        ("residual", None),
        ("residual", torch.zeros(2 * BLOCK - 1)),
        ("residual_scale", torch.ones(0)),
        ("out", torch.zeros(131, dtype=torch.uint8)),
    ],
)
def test_a_wrong_tensor_never_reaches_a_kernel(name, wrong):
    arguments = {
        "values": gaussian(2),
        "residual": gaussian(2),
        "residual_scale": torch.ones(()),
        "out": torch.zeros(132).byte(),
    }
    with pytest.raises(ValueError, match=name):
        CODECS["2bit"].encode(**arguments | {name: wrong})


def test_the_formats_do_not_change():
    # Saved residuals are in the rotated basis, and a job's hosts may run different releases.
    values = (torch.arange(4 * BLOCK) ** 2 % 1009 - 504) / 64
    digests = {
        name: hashlib.sha256(merged(codec, [], values)[0].numpy()).hexdigest()[:8] for name, codec in CODECS.items()
    }
    assert digests == {
        "bf16": "553e7476",
        "fp16": "121922b5",
        "int8": "b529761f",
        "int4": "e7cbfa1e",
        "2bit": "dcd86c99",
    }


class Signs(Format):
    name, block_bytes, rotates = "1bit", BLOCK // 8 + 4, True

    def quantise(self, blocks):
        packed = ((blocks < 0).view(-1, BLOCK // 8, 8) << torch.arange(8)).sum(2).byte()
        return torch.cat([packed, blocks.abs().mean(1, keepdim=True).view(torch.uint8)], 1)

    def dequantise(self, records):
        negative = (records[:, :-4, None] >> torch.arange(8) & 1).flatten(1)
        return (1 - 2 * negative) * records[:, -4:].view(torch.float32)


def test_a_new_codec_is_one_small_class():
    codec, gradient = Codec(Signs()), gaussian(4)
    total, _ = feed_back(codec, [gradient] * 100)
    assert (total / 100 - gradient).norm() < 0.1 * gradient.norm()
    message, residual = merged(codec, [], spoiled())
    assert residual.isfinite().all()
    assert not decoded(codec, merged(codec, [message], gaussian(7))[0])[1]


def test_a_subclass_does_not_inherit_fused_kernels():
    class Coarse(Int8):
        def choose_scale(self, sizes):
            return torch.ones(len(sizes), 1)

    assert torch.equal(round_trip(Codec(Coarse()), gaussian(1))[0], gaussian(1).round())
