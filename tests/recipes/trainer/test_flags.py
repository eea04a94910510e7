"""Every flag of train_imagenet.py changes the run or is refused by name, and bad input gets one line."""

import re
from pathlib import Path

import pytest
import torch

from paceline import __version__
from tests.recipes.runs import metrics, paceline, succeeded
from tests.support import needs

CROP = "--random-resized-crop 1"
TWO_BITS = "--update-on-kvstore --gc-type 2bit"
# Each flag with a value, and the other flags that it needs in order to act.
CHANGE_THE_WEIGHTS = {
    "--network resnet14": "",
    "--num-layers 14": "--network resnet --num-layers 8",
    "--num-classes 5": "",
    "--image-shape 3,12,8": "",
    "--dtype bfloat16": "",
    "--initializer xavier": "",
    "--kv-store dist_async": "",
    "--gc-type 2bit": "--update-on-kvstore",
    "--gc-threshold 0.1": TWO_BITS,
    "--batch-size 9": "",
    "--num-epochs 2": "",
    "--optimizer sgd": "",
    "--lr 0.5": "",
    "--lr-factor 0.5": "--lr-step-epochs 0",
    "--lr-step-epochs pow2": "",
    "--mom 0.5": "",
    "--wd 0.1": "",
    "--warmup-epochs 2": "",
    "--warmup-strategy constant": "--warmup-epochs 2",
    "--data-train val.rec": "",
    "--rgb-mean 1,2,3": "",
    "--rgb-std 1,1,1": "",
    "--pad-size 4": "--random-crop 1",
    "--fill-value 0": "--max-random-rotate-angle 45",
    "--random-crop 1": "",
    "--random-mirror 1": "",
    CROP: "",
    "--min-random-area 0.9": CROP,
    "--max-random-area 0.2": CROP,
    "--min-random-aspect-ratio 0.3": f"{CROP} --min-random-aspect-ratio 1 --max-random-aspect-ratio 2",
    "--max-random-aspect-ratio 0.5": "",
    "--min-crop-size 2": "--min-crop-size 7 --max-crop-size 8",
    "--max-crop-size 8": "--min-crop-size 2 --max-crop-size 3",
    "--min-random-scale 0.5": "",
    "--max-random-scale 2": "",
    "--max-random-rotate-angle 45": "",
    "--max-random-shear-ratio 0.5": "",
    "--max-random-h 50": "",
    "--max-random-s 50": "",
    "--max-random-l 50": "",
    "--brightness 0.5": "",
    "--contrast 0.5": "",
    "--saturation 0.5": "",
    "--pca-noise 0.5": "",
    "--use-imagenet-data-augmentation 1": "",
}
# Each flag with a value, and what only a run with it prints.
CHANGE_THE_LOG = {
    "--model-prefix kept/net": 'Saved checkpoint to "kept/net-0001.safetensors"',
    "--save-period 2 --model-prefix p --num-epochs 3": r'(?s)\A(?!.*p-0001).*"p-0002.safetensors"',
    "--disp-batches 1 --batch-size 13": r"Epoch\[0\] Batch \[1-2\]\tSpeed: \d+\.\d\d samples/sec\t",
    "--top-k 3": r"Epoch\[0\] Validation-top_k_accuracy_3=[01]\.\d{6}",
    "--loss ce,nll": r"\tcross-entropy=(\S+)\tnll-loss=\1\t",
    "--data-val train.rec": "examples=26",
    "--benchmark 1 --num-examples 96": r"(?s)\A(?!.*Validation).*1000 classes.*Batch \[0-3\]",
    "--test-io 1": r"\ABatch \[1\]\tSpeed: \d+\.\d\d samples/sec\n\Z",
}
# Each of these is either refused outright, or shown to be read by the complaint about its value.
REFUSED = {
    "--data-train-idx val.idx": "val.idx does not match train.rec",
    "--data-val-idx train.idx": "train.idx does not match val.rec",
    "--gpus 99": "needs GPU 99" if torch.cuda.is_available() else "cannot use a GPU",
    "--load-epoch 1 --num-epochs 2 --model-prefix lost": "lost-0001.safetensors does not exist",
    "--num-examples 1281167": "--num-examples is 1281167, but train.rec has 26. Remove the flag",
    "--macrobatch-size 64": "--macrobatch-size is an MXNet flag that paceline does not support. Give the batch",
    "--monitor 10": "--monitor is an MXNet flag that paceline does not support. Watch",
    "--profile-worker-suffix w.json": "worker-suffix is an MXNet flag that paceline does not support. Each log line",
    "--profile-server-suffix s.json": "server-suffix is an MXNet flag that paceline does not support. Each log line",
}
MISTAKES = {
    "--data-train nowhere.rec": "nowhere.rec does not exist",
    "--data-val train.idx": "train.idx is not a RecordIO file",
    "--num-classes 3": "train.rec: record 3 has label 3, but --num-classes 3",
    "--kv-store dsit_sync": "Did you mean dist_sync?",
    "--network resnt18": "Try resnet18",
    "--network resnet --num-layers 21": "one of 8, 14, 18, 20",
    "--network squeezenet": "Try squeezenet1_0, squeezenet1_1",
    "--network resnet18 --num-layers 50": "Remove --num-layers",
    "--network alexnet --pretrained": "timm has none for 'alexnet'",
    "--image-shape 32x32": "--image-shape '32x32' must be whole numbers",
    "--image-shape 32,32": "must be 3,HEIGHT,WIDTH",
    "--image-shape 1,28,28": "must start with 3",
    "--network squeezenet1_1": "cannot take --image-shape 3,8,8",
    "--image-shape 3,4,4 --batch-size 1": "Raise --batch-size",
    "--image-shape 3,4,4 --micro-batch-size 1": "Raise --batch-size or --micro-batch-size",
    "--batch-size 8 --global-batch-size 8": "Pass only one",
    "--lr nan": "--lr must be a finite number, but got nan",
    "--lr 0": "--lr must be a finite positive number, but got 0",
    "--lr-step-epochs 30;60": "--lr-step-epochs '30;60' must be whole numbers",
    "--lr-step-epochs cosine --lr-factor 0.5": "--lr-factor needs epochs",
    "--optimizer lbsgd": "The default already follows the large-batch recipe",
    "--warmup-strategy sqrt": "Use one of linear, constant",
    "--rgb-std 1,0,1": "--rgb-std must not contain 0",
    "--loss hinge": "Use ce, nll",
    "--gc-type 2bit --gc-threshold 0.5": "--gc-threshold applies only to MXNet's 2-bit codec",
    "--gc-type 2bit --compression int8": "contradicts",
    "--compression int8 --update-on-kvstore": "Use 2bit",
    "--dtype float16 --kv-store dist_async": "Use bfloat16",
    "--max-staleness 4": "applies only to --kv-store dist_async",
    "--load-epoch 3": "needs the --model-prefix",
    "--weights train.rec": "train.rec cannot be read as weights",
    "--gpus 0,0": "names a GPU twice",
    "--gpus 0,1 --batch-size 33": "Use a multiple of 2",
    "--out train.rec": "is not a writable folder",
}


def test_the_tables_here_have_every_flag_of_train_imagenet():
    section = needs.shared("facts/mxnet.md").read_text().partition("## train_imagenet.py")[2].partition("| Topic")[0]
    tested = {flags.split()[0] for flags in CHANGE_THE_WEIGHTS | CHANGE_THE_LOG | REFUSED}
    tested.add("--data-nthreads")  # which must change nothing; see test_the_seed_alone_decides_the_weights
    assert tested == set(re.findall(r"`(--[a-z-]+)", section))


@pytest.mark.slow
@pytest.mark.timeout(400)
def test_flags_change_the_weights(classify):
    trained = {}

    def weights_after(flags):
        if flags not in trained:
            succeeded(classify(f"--batch-size 13 --out run{len(trained)} {flags}"))
            stored = Path(f"run{len(trained)}/model.safetensors").read_bytes()
            trained[flags] = stored[8 + int.from_bytes(stored[:8], "little") :]  # the values without the header
        return trained[flags]

    pairs = CHANGE_THE_WEIGHTS.items()
    assert [flag for flag, others in pairs if weights_after(f"{others} {flag}") == weights_after(others)] == []


@pytest.mark.parametrize(("flags", "pattern"), CHANGE_THE_LOG.items())
def test_flags_change_the_log(classify, flags, pattern):
    assert re.search(pattern, output := succeeded(classify(flags))), output


@pytest.mark.parametrize(("flags", "complaint"), (REFUSED | MISTAKES).items())
def test_what_cannot_work_gets_one_line_and_leaves_no_run(classify, folder, flags, complaint):
    status, output = classify(flags)
    assert (status, len(output.splitlines())) == (2, 1), output
    assert complaint in output
    assert not list(folder.glob("run/*"))


def test_mxnets_defaults_may_be_spelled_out_and_typed_loosely(classify):
    unused = "--macrobatch-size 0 --monitor 0 --gc-type NONE --top-k 0 --benchmark 0 --data-train-idx= --gpus= --loss="
    succeeded(classify(f"{unused} --num-examples 26 --kv-store Dist_Sync --lr-step-epochs 30,60, --dtype float32"))
    assert len(metrics("run", "train")) == 1


def test_the_command_prints_its_version():
    assert paceline("--version") == (0, f"paceline {__version__}\n")


def test_a_command_without_data_is_told_what_to_add():
    assert "--data-train is missing" in paceline("train classify --num-epochs 1").output
