"""Fine-tune distilgpt2 with Transformers' Trainer. The same command resumes after a preemption.

distops launch -n 2 --run-dir runs/distilgpt2 examples/transformers_trainer.py --steps 50
"""

import torch
from common import Config, load_text
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

import distops
from distops.integrations.transformers import DistopsCallback, last_checkpoint

MODEL, LENGTH, OUTPUT = "distilbert/distilgpt2", 64, "runs/distilgpt2/trainer"


def main(config: Config) -> None:
    with distops.main_first(per_node=True):  # The others then find them in the cache.
        tokenizer = AutoTokenizer.from_pretrained(MODEL)
        model = AutoModelForCausalLM.from_pretrained(MODEL)
    tokens = torch.tensor(tokenizer(load_text(config.text).decode(), verbose=False).input_ids)
    rows = tokens[: len(tokens) // LENGTH * LENGTH].view(-1, LENGTH)
    arguments = TrainingArguments(
        OUTPUT,
        max_steps=config.steps,
        per_device_train_batch_size=2,
        logging_steps=10,
        save_total_limit=2,
        use_cpu=not torch.cuda.is_available(),
        disable_tqdm=True,
    )
    trainer = Trainer(
        model,
        arguments,
        train_dataset=[{"input_ids": row, "labels": row} for row in rows],
        callbacks=[DistopsCallback(trackers=config.trackers)],
    )
    trainer.train(resume_from_checkpoint=last_checkpoint(OUTPUT))


if __name__ == "__main__":
    main(distops.parse_config(Config))
