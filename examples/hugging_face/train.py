"""Fine-tunes distilgpt2 with the stock Trainer. Nothing in here knows of Trainshed.

trainshed run --checkpoint-dir checkpoints -- python train.py
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    Trainer,
    TrainingArguments,
    default_data_collator,
    set_seed,
)
from transformers.trainer_utils import get_last_checkpoint

MODEL = "distilbert/distilgpt2"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, help="default: Python's language reference")
    parser.add_argument("--checkpoints", type=Path, default=Path("checkpoints"))
    parser.add_argument("--output", type=Path, default=Path("model"))
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--save-steps", type=int, default=50)
    parser.add_argument("--batch-size", type=int, default=4)
    parser.add_argument("--block-size", type=int, default=128)
    args = parser.parse_args()

    set_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForCausalLM.from_pretrained(MODEL)
    text = args.text.read_text(encoding="utf-8") if args.text else "\n".join(topics.values())
    tokens = tokenizer(text, verbose=False)["input_ids"]
    ends = range(args.block_size, len(tokens) + 1, args.block_size)
    blocks = [tokens[end - args.block_size : end] for end in ends]
    if not blocks:
        parser.error(f"the text has {len(tokens)} tokens, fewer than one block")

    trainer = Trainer(
        model=model,
        processing_class=tokenizer,
        data_collator=default_data_collator,
        train_dataset=[{"input_ids": block, "labels": block} for block in blocks],
        args=TrainingArguments(
            output_dir=str(args.checkpoints),
            max_steps=args.steps,
            per_device_train_batch_size=args.batch_size,
            logging_steps=max(1, args.steps // 20),
            save_steps=args.save_steps,
            save_total_limit=2,
            report_to="none",
        ),
    )
    checkpoint = get_last_checkpoint(args.checkpoints)
    print(f"resuming from {checkpoint}" if checkpoint else f"starting from {MODEL}")
    trainer.train(resume_from_checkpoint=checkpoint)
    trainer.save_model(str(args.output))
    print(f"saved the model of step {trainer.state.global_step} in {args.output}")


if __name__ == "__main__":
    main()
