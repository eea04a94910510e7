"""Trainer, with accumulation, clipping, evaluation and checkpoints; then with LoRA, and with Adafactor."""

from common import LENGTH, RESUMES, SCRATCH, VOCABULARY, WIDTH, draw_tokens, keep
from peft import LoraConfig, get_peft_model
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments, set_seed

for name in "full", "lora", "adafactor":
    set_seed(0)
    model = GPT2LMHeadModel(GPT2Config(vocab_size=VOCABULARY, n_positions=LENGTH, n_embd=WIDTH, n_layer=3, n_head=4))
    if name == "lora":
        model = get_peft_model(model, LoraConfig(r=32, target_modules=["c_attn"], fan_in_fan_out=True))
    arguments = TrainingArguments(
        SCRATCH / name,
        max_steps=12,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        learning_rate=1e-3,
        adam_epsilon=1e-4,
        optim="adafactor" if name == "adafactor" else "adamw_torch_fused",
        max_grad_norm=0 if name == "adafactor" else 1,  # Adafactor would magnify the rounding of the norm.
        eval_strategy="steps",
        eval_steps=6,
        logging_steps=2,
        save_steps=6,
        use_cpu=True,
        ddp_backend="gloo",
        disable_tqdm=True,
    )
    train, test = ([{"input_ids": row, "labels": row} for row in draw_tokens(count)] for count in (128, 8))
    trainer = Trainer(model, arguments, train_dataset=train, eval_dataset=test)
    checkpoint = None
    if RESUMES:
        import paceline

        checkpoint = paceline.checkpoint.share(SCRATCH / name / "checkpoint-6")
    trainer.train(checkpoint)
    logs = trainer.state.log_history
    keep(name, model, *(log[key] for log in logs for key in ("loss", "grad_norm", "eval_loss") if key in log))
