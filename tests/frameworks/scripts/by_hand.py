"""A loop in the style of nanoGPT, and one on timm's task, optimizer and helpers."""

import timm
import timm.optim
import timm.task
import timm.utils
import torch
import torch.distributed as dist
from common import RANK, TinyGPT, draw_tokens, keep, make_adamw
from torch.nn.parallel import DistributedDataParallel as DDP

dist.init_process_group("gloo")

model = DDP(TinyGPT())
optimizer, scaler = make_adamw(model.parameters()), torch.amp.GradScaler("cpu")
numbers = []
for step, batches in enumerate(draw_tokens(96)[RANK::2].view(12, 2, 2, -1)):
    for group in optimizer.param_groups:
        group["lr"] = 1e-3 * min(1, (step + 1) / 4)
    if step % 6 == 0 and RANK == 0:
        with torch.no_grad():
            numbers.append(model.eval()(draw_tokens(4)))
        model.train()
        checkpoint = {"model": model.module.state_dict(), "optimizer": optimizer.state_dict()}
    for number, tokens in enumerate(batches):
        model.require_backward_grad_sync = number == len(batches) - 1
        scaler.scale(loss := model(tokens) / len(batches)).backward()
    scaler.unscale_(optimizer)
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad(set_to_none=True)
    numbers.append(loss.item())
keep("nanogpt", model, *numbers)

model = timm.create_model("test_resnet", num_classes=5)
optimizer = timm.optim.create_optimizer_v2(model, "sgdw", lr=0.01, weight_decay=0.05)
task = timm.task.ClassificationTask(model, torch.nn.CrossEntropyLoss())
task.prepare_distributed()
numbers = []
for _ in range(2):
    for _ in range(6):
        optimizer.zero_grad()
        (loss := task(torch.randn(4, 3, 32, 32), torch.randint(5, (4,)))["loss"]).backward()
        timm.utils.dispatch_clip_grad(model.parameters(), 1.0)
        optimizer.step()
        numbers.append(timm.utils.reduce_tensor(loss.detach(), 2))
    timm.utils.distribute_bn(model, 2, reduce=True)
keep("timm", model, *numbers)
dist.destroy_process_group()
