"""Lightning's Trainer, with automatic and with manual optimisation; and then Fabric."""

import lightning
import torch
from common import RANK, RESUMES, SCRATCH, TinyGPT, draw_tokens, keep, make_adamw
from lightning.pytorch.callbacks import ModelCheckpoint

HOSTS = {"accelerator": "cpu", "strategy": "ddp", "devices": 1, "num_nodes": 2}


class Automatic(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.gpt = TinyGPT()

    def training_step(self, tokens, _index):
        torch.manual_seed(2 * self.global_step + RANK)  # Lightning does not save the state of dropout.
        return self.gpt(tokens)

    def validation_step(self, tokens, _index):
        self.log("loss", self.gpt(tokens), sync_dist=True)

    def configure_optimizers(self):
        return make_adamw(self.parameters())


class Manual(Automatic):
    automatic_optimization = False

    def training_step(self, tokens, index):
        self.optimizers().zero_grad()
        self.manual_backward(super().training_step(tokens, index))
        self.optimizers().step()


def load(count):
    return torch.utils.data.DataLoader(draw_tokens(count), 2)


for name, model, options in [
    ("automatic", Automatic(), {"accumulate_grad_batches": 2, "gradient_clip_val": 1.0}),
    ("manual", Manual(), {}),
]:
    saving = ModelCheckpoint(SCRATCH / name, "{epoch}", save_top_k=-1)
    trainer = lightning.Trainer(
        **HOSTS, **options, max_epochs=2, callbacks=saving, logger=False, enable_progress_bar=False
    )
    checkpoint = None
    if RESUMES:
        import paceline

        checkpoint = paceline.checkpoint.share(SCRATCH / name / "epoch=0.ckpt")
    trainer.fit(model, load(48), load(8), ckpt_path=checkpoint)
    keep(name, model, trainer.callback_metrics["loss"])

fabric = lightning.Fabric(**HOSTS)
fabric.launch()
model, optimizer = fabric.setup(gpt := TinyGPT(), make_adamw(gpt.parameters()))
norms = []
for index, tokens in enumerate(fabric.setup_dataloaders(load(80))):
    with fabric.no_backward_sync(model, enabled=index % 2 == 0):
        fabric.backward(model(tokens))
    if index % 2:
        norms.append(fabric.clip_gradients(model, optimizer, max_norm=1.0))
        optimizer.step()
        optimizer.zero_grad()
keep("fabric", model, *norms)
