"""Hugging Face's Trainer. The faults: an evaluation on the main process only, at the end or from a callback."""

import sys

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments


class EvaluateEarly(TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        if state.is_world_process_zero and state.global_step == 3:
            control.should_evaluate = True


is_faulty, folder = sys.argv[1] == "fault", sys.argv[2]
torch.manual_seed(0)
data = [{"input_ids": tokens, "labels": tokens} for tokens in torch.randint(64, (50, 16))]
arguments = TrainingArguments(
    output_dir=folder,
    use_cpu=True,
    ddp_backend="gloo",
    per_device_train_batch_size=2,
    gradient_accumulation_steps=2,
    num_train_epochs=2,
    eval_strategy="epoch",
    save_strategy="epoch",
    load_best_model_at_end=True,
    logging_steps=2,
    dataloader_num_workers=1,
    report_to="none",
)
model = GPT2LMHeadModel(GPT2Config(vocab_size=64, n_positions=16, n_embd=16, n_layer=2, n_head=2))
trainer = Trainer(model, arguments, train_dataset=data, eval_dataset=data[:11])
if sys.argv[1] == "callback":
    trainer.add_callback(EvaluateEarly)
trainer.train()
if trainer.is_world_process_zero() or not is_faulty:
    trainer.evaluate()  # culprit
trainer.accelerator.wait_for_everyone()
trainer.accelerator.end_training()
