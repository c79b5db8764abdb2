"""Teach a small language model to prefer counting up, with TRL's DPO. Nothing here mentions the sharding library:

    zeroshard launch --nproc-per-node 2 --stage 3 examples/dpo.py

The policy and the frozen reference are both sharded. With `torchrun` in place of the launcher, and without --stage, the
same script runs under DDP and prints the same losses. It needs `pip install trl`, and downloads nothing unless --model
names a model on the hub.
"""

import argparse
import copy
import random

import torch
import transformers as tf
from datasets import Dataset
from tokenizers import Tokenizer, models, pre_tokenizers
from trl import DPOConfig, DPOTrainer

NUMBERS = 64


def random_model():
    """A Llama of 0.8 million parameters, whose words are the numbers."""
    vocabulary = {word: index for index, word in enumerate(["<pad>", "</s>", *map(str, range(NUMBERS))])}
    words = Tokenizer(models.WordLevel(vocabulary, "<pad>"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    sizes = {"hidden_size": 128, "intermediate_size": 344, "num_hidden_layers": 4, "num_attention_heads": 4}
    config = tf.LlamaConfig(vocab_size=len(vocabulary), pad_token_id=0, bos_token_id=None, eos_token_id=1, **sizes)
    tokenizer = tf.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", eos_token="</s>")
    return tf.LlamaForCausalLM(config), tokenizer


def preferences(count):
    """After `7 8`, the answer `9 10 11` is better than three other numbers."""

    def text(numbers):
        return "".join(f" {number}" for number in numbers)

    rows = [
        {
            "prompt": text(range(first, first + 2)),
            "chosen": text(range(first + 2, first + 5)),
            "rejected": text(random.sample(range(NUMBERS), 3)),
        }
        for first in random.choices(range(NUMBERS - 4), k=count)
    ]
    return Dataset.from_list(rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", help="a pretrained model's name or folder; by default a small random one")
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--output", default="runs/dpo")
    options = parser.parse_args()

    tf.set_seed(0)
    if options.model:
        model = tf.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
        reference = tf.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
        tokenizer = tf.AutoTokenizer.from_pretrained(options.model)
    else:
        model, tokenizer = random_model()
        reference = copy.deepcopy(model)
    args = DPOConfig(
        options.output,
        max_steps=options.steps,
        learning_rate=1e-5 if options.model else 2e-3,
        beta=0.5,
        bf16=False,
        use_cpu=not torch.accelerator.is_available(),
        save_strategy="no",
        report_to="none",
    )
    data = {"train_dataset": preferences(1024), "eval_dataset": preferences(64)}
    trainer = DPOTrainer(model, reference, args, processing_class=tokenizer, **data)

    trainer.accelerator.print(f"Training on {args.device.type}. Ranks: {args.world_size}.")
    before = trainer.evaluate()["eval_loss"]
    trainer.train()
    after = trainer.evaluate()["eval_loss"]
    trainer.save_model()
    trainer.accelerator.print(f"Held-out loss before: {before:.4f}, after: {after:.4f}")
    return before, after


if __name__ == "__main__":
    main()
