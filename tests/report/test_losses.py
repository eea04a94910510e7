"""The loss that users' scripts log. The files in logs/ were written by Transformers 5.27 and Lightning 2.6."""

import csv
import json
import shutil
from pathlib import Path

import pytest

from paceline.errors import InputError
from paceline.report.losses import find_log, read_losses
from tests.launch.runs import User
from tests.report.test_pages import Page, job, write

LOGS = Path(__file__).with_name("logs")


def losses_in(folder, text, name="output.log"):
    (folder / name).write_text(text)
    return read_losses([folder / name])


def test_trainers_state_and_its_printed_lines_give_the_same_losses():
    history = json.loads((LOGS / "trainer_state.json").read_text())["log_history"]
    saved, printed = (read_losses([LOGS / name]) for name in ("trainer_state.json", "trainer.log"))
    assert (saved.axis, printed.axis, list(printed.points)) == ("step", "epoch", ["loss", "eval_loss"])
    for name in "loss", "eval_loss":
        logged = [entry for entry in history if name in entry]
        assert saved.points[name] == [(entry["step"], entry[name]) for entry in logged]
        assert printed.points[name] == [(entry["epoch"], round(entry[name], 3)) for entry in logged]


def test_lightnings_table_and_its_progress_bar_give_the_same_losses():
    rows = list(csv.DictReader((LOGS / "metrics.csv").read_text().splitlines()))
    saved, printed = (read_losses([LOGS / name]) for name in ("metrics.csv", "lightning.log"))
    for name in "train_loss", "val_loss":
        logged = [(int(row["step"]), float(row[name])) for row in rows if row[name]]
        assert saved.points[name] == logged
        assert printed.points[name] == [(step + 1, float(f"{loss:.3g}")) for step, loss in logged]


PRINTED = {
    "loss 1.5\nloss=0.5\nloss=0.5": ("log entry", {"loss": [(1, 1.5), (2, 0.5), (3, 0.5)]}),
    "iter 1,000: loss 2e-1, time 3ms, mfu 1%\nstep 1000: train loss 3., val loss .4.": (
        "step",
        {"loss": [(1000, 0.2)], "train loss": [(1000, 3)], "val loss": [(1000, 0.4)]},
    ),
    "Epoch [1/2], Step [6/6], Loss: 2\nEpoch [2/2], Step [1/6], Loss: 1": ("epoch", {"Loss": [(1, 2), (2, 1)]}),
    "step=7 loss=tensor(1.25, grad_fn=<M>) loss_scale=128": ("step", {"loss": [(7, 1.25)]}),
    '{"global_step": 3, "Loss/train": -1}': ("step", {"Loss/train": [(3, -1)]}),
    "[a rank 0] step 1 \x1b[1mloss\x1b[0m 2\n[b rank 1] step 1 loss 9": ("step", {"loss": [(1, 2)]}),
}


@pytest.mark.parametrize(("text", "expected"), PRINTED.items())
def test_printed_losses_are_read(tmp_path, text, expected):
    losses = losses_in(tmp_path, text)
    assert (losses.axis, losses.points) == expected


def test_a_table_that_a_spreadsheet_saved_gives_the_same_losses(tmp_path):
    text = "\ufeffMy loss\r\n\r\nEpoch;Step; loss\r\n0;1;2,5\r\n;;\r\n0;2;1,5\r\n"
    assert losses_in(tmp_path, text, "A.CSV").points == {"loss": [(1, 2.5), (2, 1.5)]}


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        ("a.log", "packet loss 3%, loss_scale 8", "has no loss"),
        ("a.log", "loss 1,25", "loss must be a number such as 1.5, but got '1,25'"),
        ("a.csv", "time,loss\n1,2", "no column named step or epoch"),
        ("a.json", "{}", "it has no 'log_history'"),
    ],
)
def test_what_is_not_a_loss_is_refused(tmp_path, name, text, words):
    with pytest.raises(InputError, match=words):
        losses_in(tmp_path, text, name)


def test_a_long_run_is_averaged_and_divergence_is_said(tmp_path):
    lines = [f"step {step} loss {step % 2 if step <= 4000 else 'nan'}\n" for step in range(1, 4100)]
    losses = losses_in(tmp_path, "".join(lines))
    assert losses.points == {"loss": [(step, 0.5) for step in range(4, 4001, 4)]}
    assert losses.gaps == ["The curve of loss leaves out NaN and infinity, which begin at step 4001."]


@pytest.mark.parametrize("pattern", ["checkpoint-{}/trainer_state.json", "lightning_logs/version_{}/metrics.csv"])
def test_the_newest_log_in_the_folder_is_drawn(tmp_path, command, pattern):
    for number in 9, 10:
        (path := tmp_path / pattern.format(number)).parent.mkdir(parents=True)
        shutil.copy(LOGS / path.name, path)
    assert (find_log(tmp_path), command("report", write(tmp_path, job()))[0]) == (path, 0)
    assert f"Loss, from {path.parent.name}/{path.name}" in Page(tmp_path / "report.html").text


def test_a_named_log_must_be_readable_and_its_names_stay_text(tmp_path, command):
    run, log = write(tmp_path / "run", job()), tmp_path / "<script>$x^$.log"
    (run / "trainer_state.json").write_text("{")
    status, output = command("report", run)
    assert (status, "There is no loss curve, since the loss cannot be read" in output) == (0, True)
    assert command("report", run, "--log", run)[0] == command("report", run, "--log", log)[0] == 2
    log.write_text("_名_loss 1\n", encoding="utf-8")
    assert command("report", run, "--log", log)[0] == 0
    page = Page(run / "report.html")
    assert ("script" in page.tags, log.name in page.text, "_名_loss" in page.text) == (False, True, True)


SCRIPT = """
import paceline, torch
model = torch.nn.Linear(2, 2)
model, optimizer = paceline.parallelize(model, torch.optim.SGD(model.parameters(), 0.1))
for step in range(3):
    model(torch.ones(2)).sum().backward()
    optimizer.step()
    print(f"step {step} my_loss {step}")
"""


@pytest.mark.slow
def test_the_loss_is_found_in_the_output_of_the_job_that_was_recorded(tmp_path):
    user = User(tmp_path)
    user.variables["PACELINE_RECORD"] = "run"
    assert user.run("launch", "-n", 1, "python", "-c", SCRIPT).returncode == 0
    assert user.run("launch", "-n", 1, "echo", "other_loss 1").returncode == 0
    assert user.run("report", "run").returncode == 0
    text = Page(user.folder / "run/report.html").text
    assert ("my_loss" in text, "other_loss" in text) == (True, False)
