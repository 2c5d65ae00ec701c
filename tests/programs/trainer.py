"""An ordinary Hugging Face Trainer script that resumes from its last checkpoint.

The model is a tiny GPT-2 that learns to count. Each rank prints the steps that it has done. A step
for which the file hold-STEP exists waits until that is removed, so that a test can strike there.
"""

import hashlib
import os
import socket
import time
from pathlib import Path
from typing import Any

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments
from transformers.trainer_utils import get_last_checkpoint

STEPS, WORDS = 40, 16


def say(text: str) -> None:
    rank, attempt = os.environ["RANK"], os.environ["RCX_ATTEMPT"]
    os.write(1, f"attempt {attempt} rank {rank} {text}\n".encode())


class Progress(TrainerCallback):  # type: ignore[misc]
    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        say(f"starts from {state.global_step} on {socket.gethostname()} pid {os.getpid()}")

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        say(f"did step {state.global_step}.")
        while Path(f"hold-{state.global_step}").exists():
            time.sleep(0.05)


def main() -> None:
    torch.manual_seed(0)
    config = GPT2Config(vocab_size=WORDS, n_positions=8, n_embd=32, n_layer=1, n_head=2)
    model = GPT2LMHeadModel(config)
    rows = [(torch.arange(8) + first) % WORDS for first in range(96)]
    arguments = TrainingArguments(
        output_dir="checkpoints",
        max_steps=STEPS,
        save_steps=5,
        learning_rate=1e-2,
        per_device_train_batch_size=4,
        use_cpu=True,
        ddp_backend="gloo",
        report_to=[],
        disable_tqdm=True,
    )
    data = [{"input_ids": row, "labels": row} for row in rows]
    trainer = Trainer(model, arguments, train_dataset=data, callbacks=[Progress()])
    Path(arguments.output_dir).mkdir(exist_ok=True)
    trainer.train(resume_from_checkpoint=get_last_checkpoint(arguments.output_dir))

    batch = torch.stack(rows)
    guesses = model.eval()(batch).logits.argmax(-1)
    is_right = bool((guesses[:, :-1] == batch[:, 1:]).all())
    weights = torch.cat([it.detach().flatten() for it in model.parameters()])
    digest = hashlib.sha256(weights.numpy().tobytes()).hexdigest()
    say(f"ends at {trainer.state.global_step}, can count: {is_right}, weights {digest}")


main()
