"""Fine-tune a pretrained language model on a text file, in full or with LoRA, with the model split across ranks.

    torchrun --standalone --nproc-per-node 2 examples/finetune.py --text book.txt --output runs/book

The same command carries on after an interruption. At the end, transformers' `from_pretrained` loads OUTPUT/model.
It needs zeroshard's `hf` extra.
"""

import argparse
import os
from pathlib import Path
from pydoc_data.topics import topics

import peft
import torch
import torch.distributed as dist
import transformers
from tqdm import tqdm

import zeroshard
import zeroshard.hf

RANK, WORLD_SIZE = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
RESUMED_AS_IS = ("model", "lora", "steps", "batch_size", "context", "learning_rate")


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on the Hugging Face Hub, or a folder")
    parser.add_argument("--text", type=Path, help="a UTF-8 text file to learn (default: Python's own documentation)")
    parser.add_argument("--output", type=Path, default=Path("runs/finetune"), help="for checkpoints and the model")
    parser.add_argument("--lora", action="store_true", help="train adapters of rank 8, and merge them at the end")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--batch-size", type=int, default=4, help="for all ranks together")
    parser.add_argument("--context", type=int, default=64, help="tokens in each sequence")
    parser.add_argument("--held-out", type=int, default=16, help="sequences to measure the loss on, never trained on")
    parser.add_argument("--learning-rate", type=float, help="default: 1e-4, or 1e-3 with --lora")
    parser.add_argument("--save-every", type=int, default=10, metavar="STEPS")
    parser.add_argument("--unsharded", action="store_true", help="for comparison: plain PyTorch, and nothing saved")
    args = parser.parse_args()
    if args.learning_rate is None:
        args.learning_rate = 1e-3 if args.lora else 1e-4
    if min(args.steps, args.batch_size, args.held_out, args.save_every, args.context - 1, args.learning_rate) <= 0:
        parser.error("--context must be at least 2, and the other numbers positive")
    if args.batch_size % WORLD_SIZE:
        parser.error(f"--batch-size must be a multiple of the {WORLD_SIZE} ranks")
    if args.unsharded and WORLD_SIZE > 1:
        parser.error("--unsharded runs in one process: start it with python")
    try:
        text = args.text.read_text(encoding="utf-8-sig") if args.text else " ".join(" ".join(topics.values()).split())
    except (OSError, UnicodeError) as error:
        parser.error(f"cannot read {str(args.text)!r} as UTF-8 text: {error}")
    return args, text


def choose_device():
    """A GPU of its own for each rank, if there are enough."""
    if torch.cuda.device_count() < int(os.environ.get("LOCAL_WORLD_SIZE", 1)):
        return torch.device("cpu")
    return torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))


def split(text, tokenizer, args):
    """Sequences to train on and to hold out, shuffled alike on all ranks."""
    tokens = torch.tensor(tokenizer(text, verbose=False).input_ids, dtype=torch.long)
    count = len(tokens) // args.context
    if count < args.held_out + args.batch_size:
        raise SystemExit(f"The text gives {count} sequences, too few for --held-out and one batch.")
    sequences = tokens[: count * args.context].view(count, args.context)
    sequences = sequences[torch.randperm(count, generator=torch.Generator().manual_seed(0))]
    return sequences[args.held_out :], sequences[: args.held_out]


def load_model(args):
    auto_class = transformers.AutoModelForCausalLM
    if args.unsharded:
        model = auto_class.from_pretrained(args.model, dtype=torch.float32)
    else:
        model = zeroshard.hf.from_pretrained(auto_class, args.model, dtype=torch.float32)
    if args.lora:
        torch.manual_seed(0)
        model = peft.get_peft_model(model, peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear"))
    return model.eval()  # No dropout, so that the result does not depend on the number of ranks.


@torch.no_grad()
def held_out_loss(model, sequences, device):
    total = torch.zeros((), device=device)
    for sequence in sequences[RANK::WORLD_SIZE].to(device):
        total += model(sequence[None], labels=sequence[None]).loss
    if WORLD_SIZE > 1:
        dist.all_reduce(total)
    return total.item() / len(sequences)


def say(message):
    if RANK == 0:
        print(message, flush=True)


def main():
    args, text = parse_arguments()
    device = choose_device()
    transformers.logging.disable_progress_bar()
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    training, held_out = split(text, tokenizer, args)
    model = load_model(args)
    if args.context > getattr(model.config, "max_position_embeddings", args.context):
        raise SystemExit(f"--context can be at most {model.config.max_position_embeddings} for this model.")

    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], args.learning_rate, fused=True)
    if args.unsharded:
        model.to(device)
    else:
        model, optimizer = zeroshard.shard(model, optimizer, stage=3, device=device)  # the one line
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / args.steps)

    checkpoints, settings = args.output / "checkpoints", {name: getattr(args, name) for name in RESUMED_AS_IS}
    if not args.unsharded and (newest := zeroshard.latest(checkpoints)):
        extra = zeroshard.load(newest, model, optimizer)
        if extra["settings"] != settings:
            raise SystemExit(f"That run was started with {extra['settings']}. Repeat those, or change --output.")
        scheduler.load_state_dict(extra["scheduler"])
        done, before = extra["step"], extra["before"]
        say(f"Resuming after step {done}")
    else:
        done, before = 0, held_out_loss(model, held_out, device)
    say(f"Held-out loss before: {before:.4f}")

    progress = tqdm(range(done + 1, args.steps + 1), initial=done, total=args.steps, unit="step", disable=RANK != 0)
    for step in progress:
        rows = torch.arange((step - 1) * args.batch_size, step * args.batch_size) % len(training)
        batch = training[rows[RANK::WORLD_SIZE]].to(device)
        loss = model(batch, labels=batch).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        scheduler.step()
        model.zero_grad()
        progress.set_postfix_str(f"loss {loss.item():.3f}", refresh=False)

        if not args.unsharded and step % args.save_every == 0:
            extra = {"step": step, "scheduler": scheduler.state_dict(), "before": before, "settings": settings}
            zeroshard.save(checkpoints / f"step-{step:06}", model, optimizer, extra=extra, keep=2)

    say(f"Held-out loss after: {held_out_loss(model, held_out, device):.4f}")
    if args.unsharded:
        return
    say(zeroshard.stats(model))

    final = model.merge_and_unload() if args.lora else model
    if RANK == 0:  # One rank may read all the weights alone.
        final.save_pretrained(args.output / "model")
        tokenizer.save_pretrained(args.output / "model")
    if WORLD_SIZE > 1:
        dist.barrier()
    say(f"The model is in {str(args.output / 'model')!r}")


if __name__ == "__main__":
    main()
