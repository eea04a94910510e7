"""`paceline train classify`, `evaluate` and `predict` without a launcher."""

import json
import re
import shutil
from io import BytesIO
from pathlib import Path

import pytest
import timm
import torch
from PIL import Image
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
from tensorboard.util.tensor_util import make_ndarray
from torchvision.transforms import functional

from paceline.data import RecordFile
from paceline.data.recordio import write_records
from paceline.data.shapes import SHAPES
from paceline.errors import InputError
from paceline.recipes.trainer import devices
from tests.recipes.runs import (
    facts,
    load_in_plain_torchvision,
    metrics,
    paceline,
    run,
    spoil_image,
    succeeded,
    weights,
)

FROZEN = "--lr 1e-30 --wd 0"


def unpack(records, root, names=SHAPES):
    for record in RecordFile(records):
        path = Path(root, names[int(record.label[0])], f"{record.id}.jpg")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(record.payload)


def chances_in(model, saved, images):
    pixels = torch.stack([functional.to_tensor(Image.open(image)) for image in images])
    return model(functional.normalize(pixels, saved["rgb_mean"], saved["rgb_std"])).softmax(dim=1)


def test_the_log_evaluate_and_plain_torchvision_agree_on_the_scores(classify):
    flags = "--network resnet --num-layers 18 --image-shape 3,32,32 --num-epochs 2 --batch-size 13 --top-k 2 --loss ce"
    succeeded(classify(f"{flags} --data-val train.rec --save-period 2"))
    model, saved = load_in_plain_torchvision("run")
    records = RecordFile("train.rec")
    chances = chances_in(model, saved, [BytesIO(record.payload) for record in records])
    classes = torch.tensor([[int(record.label[0])] for record in records])
    first, second = (chances.topk(2).indices == classes).float().mean(dim=0).tolist()
    scores = {"accuracy": first, "top_k_accuracy_2": first + second}
    scores["cross-entropy"] = -chances.gather(1, classes).log().mean().item()

    assert (saved["format_version"], saved["network"], model.fc.out_features) == (1, "resnet18", 4)
    last = {"event": "validation", "epoch": 1, "step": 4, "examples": 26}
    assert metrics("run", "validation")[-1] == last | {k: pytest.approx(v, rel=1e-4) for k, v in scores.items()}
    assert f"Validation-accuracy={first:f}\texamples=26" in succeeded(paceline("evaluate run --data-nthreads 0"))
    assert "examples=9" in succeeded(paceline("evaluate run/model.safetensors --data-val val.rec --data-nthreads 0"))


def test_predict_names_the_classes_that_plain_timm_finds_and_goes_on_after_a_bad_file(classify):
    unpack("train.rec", "train")
    unpack("val.rec", "val")
    succeeded(classify("--data-train train --data-val val --network test_resnet --image-shape 3,32,32"))
    saved = facts("run")
    model = timm.create_model(saved["network"], **saved["arguments"]).eval()
    model.load_state_dict(weights("run"))
    expected = dict(zip(sorted(SHAPES), chances_in(model, saved, ["val/ring/1.jpg"])[0].tolist(), strict=True))

    status, output = paceline("predict run val.idx val/ring/1.jpg")
    complaint, answer = output.splitlines()
    path, *words = answer.split("\t")
    assert (status, "val.idx" in complaint, path) == (2, True, "val/ring/1.jpg")
    assert dict(zip(words[::2], map(float, words[1::2]), strict=True)) == pytest.approx(expected, abs=1e-3)
    assert words[0] == max(expected, key=expected.get)


def test_evaluate_reads_the_best_checkpoint_or_that_of_an_unfinished_run(classify):
    succeeded(classify("--num-epochs 5 --batch-size 13 --lr 0.2"))
    accuracies = [line["accuracy"] for line in metrics("run", "validation")]
    assert f"accuracy={max(accuracies):f}" in succeeded(paceline("evaluate run --best --data-nthreads 0"))
    Path("run/model.safetensors").unlink()
    output = succeeded(paceline("evaluate run --data-nthreads 0"))
    assert ("the checkpoint of step 10" in output, f"accuracy={accuracies[-1]:f}" in output) == (True, True)


@pytest.mark.slow
def test_earlier_weights_get_a_new_head_only_if_the_classes_differ(classify):
    unpack("train.rec", "train")
    unpack("train.rec", "others", names="abcd")
    unpack("train.rec", "capitals", names=[name.upper() for name in SHAPES])
    succeeded(classify("--data-train train --data-val train --seed 5"))
    earlier = weights("run")
    torch.save({"state_dict": {f"module.{name}": tensor for name, tensor in earlier.items()}}, "ddp.pth")
    cases = {
        "run --data-train train --data-val train": False,
        "run --data-train capitals --data-val train": False,
        "ddp.pth": False,
        "run --data-train others --data-val others": True,
        "run --num-classes 7": True,
    }
    for flags, new_head in cases.items():
        assert ("new head" in succeeded(classify(f"--out next {FROZEN} --weights {flags}"))) == new_head
        assert torch.equal(weights("next")["0.weight"], earlier["0.weight"])
        assert torch.equal(weights("next")["8.weight"][:4], earlier["8.weight"]) != new_head
        shutil.rmtree("next")
    assert "Pass --network resnet8" in classify("--out next --weights run --network resnet14").output


def test_pretrained_weights_come_from_the_hub(classify, monkeypatch):
    published = timm.create_model("test_resnet").state_dict()
    requests = []
    monkeypatch.setattr(
        "timm.models._builder.load_state_dict_from_hf", lambda name, *_, **__: requests.append(name) or dict(published)
    )
    succeeded(classify(f"--network test_resnet --pretrained --image-shape 3,32,32 {FROZEN}"))
    assert requests == ["timm/test_resnet.r160_in1k"]
    assert torch.equal(weights("run")["conv1.0.weight"], published["conv1.0.weight"])
    assert len(weights("run")["fc.bias"]) == 4


@pytest.mark.parametrize("path", ["", "--update-on-kvstore"])
def test_load_epoch_goes_on_with_that_epochs_weights_order_and_rate(classify, path):
    flags = f"--num-epochs 2 --batch-size 13 --mom 0 --lr-step-epochs 1 --model-prefix net {path}"
    assert "Update[3]: Change learning rate to 5.07813e-04" in succeeded(classify(flags))
    succeeded(classify(f"{flags} --load-epoch 1 --out next"))
    assert [line["epoch"] for line in metrics("next", "train")] == [1]
    torch.testing.assert_close(weights("next"), weights("run"), rtol=0, atol=0)


@pytest.mark.slow
def test_the_seed_alone_decides_the_weights(classify, folder):
    augmented = "--network squeezenet1_1 --image-shape 3,32,32 --random-resized-crop 1 --batch-size 8"  # has dropout
    for flags in ["--out a", "--out b --data-nthreads 2 --disp-batches 1 --checkpoint-steps 3", "--out c --seed 1"]:
        succeeded(classify(f"{augmented} {flags}"))
    a, b, c = ((folder / name / "model.safetensors").read_bytes() for name in "abc")
    assert a == b != c
    (whole_epoch,), each_step = metrics("a", "train"), metrics("b", "train")
    assert whole_epoch["loss"] == pytest.approx(sum(line["loss"] for line in each_step) / 4)


def test_the_steps_parts_add_up_and_reach_tensorboard(classify):
    output = succeeded(classify("--batch-size 7 --disp-batches 2"))
    assert re.search(r"ms a step: data \d+, forward \d+, backward \d+, network \d+, update \d+\n", output)
    lines = metrics("run", "train")
    for line in lines:
        parts = [value for name, value in line.items() if name.endswith("_seconds")]
        assert (len(parts), 0 < sum(parts) <= 7 / line["samples_per_second"]) == (5, True)
    events = EventAccumulator("run/tensorboard", size_guidance={"tensors": 0})
    events.Reload()
    shown = {event.step: make_ndarray(event.tensor_proto).item() for event in events.Tensors("train/loss")}
    assert shown == pytest.approx({line["step"]: line["loss"] for line in lines})


def test_float16_scales_its_loss_and_follows_float32(classify):
    for dtype in ("float16", "float32"):
        succeeded(classify(f"--dtype {dtype} --out {dtype} --batch-size 13 --num-epochs 2 --max-grad-norm 0.5"))
    half, full = ([line["loss"] for line in metrics(out, "train")] for out in ("float16", "float32"))
    assert half != full
    assert half == pytest.approx(full, rel=0.02)


@pytest.mark.parametrize(("batch_size", "steps"), [(25, 2), (40, 1)], ids=["one left over", "less than a batch"])
def test_any_number_of_examples_trains_under_batch_norm(classify, batch_size, steps):
    output = succeeded(classify(f"--batch-size {batch_size}"))
    assert (metrics("run", "train")[-1]["step"], "repeats some" in output) == (steps, steps == 1)


def test_data_of_one_class_is_refused(classify, folder):
    write_records(folder / "zeros.rec", RecordFile("train.rec")[::4])
    status, output = classify("--data-train zeros.rec --data-val zeros.rec")
    assert (status, "every label in zeros.rec is 0" in output) == (2, True)


def test_a_bad_validation_image_costs_neither_the_weights_nor_the_epoch(classify, folder):
    spoil_image(folder / "val.rec", 5)
    status, output = classify()
    assert (status, "val.rec: record 5 is not an image" in output) == (2, True)
    assert facts("run")["network"] == "resnet8"
    assert "Batch [" not in succeeded(classify("--resume --skip-corrupt"))
    assert [line["examples"] for line in metrics("run", "validation")] == [8]


def test_a_diverged_run_stops_and_saves_no_nan(classify, folder):
    status, output = classify("--lr 1e30 --batch-size 4 --disp-batches 1")
    assert (status, "Try a smaller --lr" in output) == (1, True)
    assert not (folder / "run/model.safetensors").exists()
    json.dumps(metrics("run", "train"), allow_nan=False)


def test_a_worker_with_two_gpus_becomes_two_ranks_of_half_the_batch(classify, monkeypatch):
    requests, trainings = [], []
    monkeypatch.setattr("paceline.launch.fan_out", lambda *request: requests.append(request) or 7)
    monkeypatch.setattr("paceline.recipes.trainer.train", lambda _, options: trainings.append(options))
    assert classify("--gpus 4,6 --batch-size 64").status == 7
    ((command, count),) = requests
    classify(" ".join(command[command.index("classify") + 1 :]))
    (options,) = trainings
    assert [devices.choose_device(options.gpus, local_rank) for local_rank in range(count)] == ["cuda:4", "cuda:6"]
    assert options.global_batch(8) == 256


def test_a_recipe_leaves_the_choice_of_gpu_to_init_unless_told(folder, monkeypatch):
    chosen = []
    monkeypatch.setattr(
        "paceline.recipes.trainer.train", lambda _, options: chosen.append(devices.choose_device(options.gpus, 1))
    )
    for recipe in "classify", "detect", "video":
        succeeded(*(paceline(f"train {recipe} --data-train x {flags}") for flags in ("", "--gpus=", "--gpus 3")))
    assert chosen == [None, "cpu", "cuda:3"] * 3


def test_ranks_may_not_share_a_gpu_or_mix_gpus_with_cpus():
    devices.check_devices([("a", "cpu", ""), ("a", "cpu", "")])
    # As under a scheduler that shows each task its own card.
    devices.check_devices([("a", "cuda:0", "GPU-1"), ("a", "cuda:0", "GPU-2"), ("b", "cuda:0", "GPU-3")])
    with pytest.raises(InputError, match=r"ranks 1 and 2 would share cuda:0 on b.*Leave out --gpus"):
        devices.check_devices([("a", "cuda:0", "GPU-1"), ("b", "cuda:0", "GPU-2"), ("b", "cuda:0", "GPU-2")])
    with pytest.raises(InputError, match="on cuda:0, but rank 1 on b on cpu"):
        devices.check_devices([("a", "cuda:0", "GPU-1"), ("b", "cpu", "")])


def test_a_run_that_moved_with_its_data_is_evaluated_on_it_and_is_hidden_from_git(classify, folder):
    succeeded(classify())
    assert run("sh", "-c", "git init -q && touch run/notes.txt && git ls-files -o --exclude-standard run").stdout == (
        "run/notes.txt\n"
    )
    Path("moved").mkdir()
    Path("run").rename("moved/run")
    Path("val.rec").rename("moved/val.rec")
    assert f"on {folder}/moved/val.rec" in succeeded(paceline("evaluate moved/run --gpus="))
    Path("moved/val.rec").unlink()
    assert "does not exist here. Pass --data-val" in paceline("evaluate moved/run").output


@pytest.mark.parametrize("side", [64, 65])
def test_thumbnails_are_augmented_only_on_request(classify, side):
    output = succeeded(classify(f"--image-shape 3,{side},{side} --batch-size 2 --data-train val.rec"))
    assert ("--random-resized-crop 1" in output) == (side > 64)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("flags", ["", "--dtype float16", "--update-on-kvstore", "--micro-batch-size 5"])
def test_a_gpu_follows_the_cpu_in_mixed_precision_and_resumes(classify, flags):
    succeeded(classify(f"--num-epochs 2 {flags} --dtype float32 --out cpu"))
    torch.distributed.destroy_process_group()
    succeeded(classify(f"--gpus 0 {flags}"), classify(f"--gpus 0 {flags} --num-epochs 2 --resume"))
    on_gpu, on_cpu = ([line["loss"] for line in metrics(out, "train")] for out in ("run", "cpu"))
    assert on_gpu == pytest.approx(on_cpu, rel=0.05)
