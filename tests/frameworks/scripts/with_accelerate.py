"""An Accelerate loop with accumulation, clipping, a scheduler and saved states."""

import torch
from accelerate import Accelerator
from accelerate.utils import ProjectConfiguration
from common import RESUMES, SCRATCH, TinyGPT, draw_tokens, keep, make_adamw

project = ProjectConfiguration(save_on_each_node=True)
accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2, project_config=project)
model = TinyGPT()
optimizer = make_adamw(model.parameters())
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 8, 0.5)
loader = torch.utils.data.DataLoader(draw_tokens(48), 2)
model, optimizer, scheduler, loader = accelerator.prepare(model, optimizer, scheduler, loader)
if RESUMES:
    accelerator.load_state(SCRATCH / "epoch0")
for epoch in range(RESUMES, 2):
    numbers = []
    for tokens in loader:
        with accelerator.accumulate(model):
            accelerator.backward(loss := model(tokens))
            if accelerator.sync_gradients:
                numbers += [accelerator.clip_grad_norm_(model.parameters(), 1.0), accelerator.gather(loss).mean()]
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
    accelerator.save_state(SCRATCH / f"epoch{epoch}", safe_serialization=False)
keep("accelerate", accelerator.unwrap_model(model), *numbers)
accelerator.end_training()
