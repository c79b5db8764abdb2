"""Fine-tune a pretrained language model on a text file, in full or with LoRA, with the model split across ranks.

    torchrun --standalone --nproc-per-node 2 examples/finetune.py --text book.txt --output runs/book

The same command carries on after an interruption. At the end, transformers' `from_pretrained` loads OUTPUT/model.
It needs zeroshard's `hf` extra. This tries it on one device, with no download:

    python examples/finetune.py --tiny --output runs/tiny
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

RESUMED_AS_IS = ("model", "lora", "steps", "batch_size", "context", "learning_rate")


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on the Hugging Face Hub, or a folder")
    parser.add_argument("--tiny", dest="model", action="store_const", const=None, help="a small random GPT-2 instead")
    parser.add_argument("--text", type=Path, help="a UTF-8 text file to learn (default: Python's own documentation)")
    parser.add_argument("--output", type=Path, default=Path("runs/finetune"), help="for checkpoints and the model")
    parser.add_argument("--lora", action="store_true", help="train adapters of rank 8, and merge them at the end")
    parser.add_argument("--device", help="such as cuda or cpu (default: the accelerator, if each rank can have one)")
    parser.add_argument("--offload", action="store_true", help="keep the shards and optimizer state in host memory")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--batch-size", type=int, default=4, help="for all ranks together")
    parser.add_argument("--context", type=int, default=64, help="tokens in each sequence")
    parser.add_argument("--held-out", type=int, default=16, help="sequences to measure the loss on, never trained on")
    parser.add_argument("--learning-rate", type=float, help="default: 1e-4, or 1e-3 with --lora or --tiny")
    parser.add_argument("--save-every", type=int, default=10, metavar="STEPS")
    parser.add_argument("--unsharded", action="store_true", help="for comparison: plain PyTorch, and nothing saved")
    args = parser.parse_args()
    if args.learning_rate is None:
        args.learning_rate = 1e-3 if args.lora or args.model is None else 1e-4
    if min(args.steps, args.batch_size, args.held_out, args.save_every, args.context - 1, args.learning_rate) <= 0:
        parser.error("--context must be at least 2, and the other numbers positive")
    if args.unsharded and int(os.environ.get("WORLD_SIZE", 1)) > 1:
        parser.error("--unsharded runs in one process: start it with python")
    try:
        text = args.text.read_text(encoding="utf-8-sig") if args.text else " ".join(" ".join(topics.values()).split())
    except (OSError, UnicodeError) as error:
        parser.error(f"cannot read {str(args.text)!r} as UTF-8 text: {error}")
    return args, text


def choose_device(wanted):
    """The kind of device, and why if it is the CPU. `shard` gives each rank its own device of that kind."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if wanted:
        return wanted, ""
    if accelerator is None or accelerator.type == "mps":  # Apple's GPUs have no collectives.
        return "cpu", ", since PyTorch finds no accelerator that ranks can train on"
    if (devices := torch.accelerator.device_count()) < (ranks := int(os.environ.get("LOCAL_WORLD_SIZE", 1))):
        return "cpu", f", NOT on {accelerator.type}: this host has {ranks} ranks and {devices} such devices"
    return accelerator.type, ""


def split(text, tokenizer, args):
    """Sequences to train on and to hold out, shuffled alike on all ranks."""
    tokens = torch.tensor(tokenizer(text, verbose=False).input_ids, dtype=torch.long)
    count = len(tokens) // args.context
    if count < args.held_out + args.batch_size:
        raise SystemExit(f"The text gives {count} sequences, too few for --held-out and one batch.")
    sequences = tokens[: count * args.context].view(count, args.context)
    sequences = sequences[torch.randperm(count, generator=torch.Generator().manual_seed(0))]
    return sequences[args.held_out :], sequences[: args.held_out]


def load_tokenizer(args):
    if args.model is None:
        return transformers.ByT5Tokenizer()  # It reads bytes, and so needs no files.
    return transformers.AutoTokenizer.from_pretrained(args.model)


def load_model(args):
    auto_class = transformers.AutoModelForCausalLM
    if args.model is None:
        torch.manual_seed(0)
        shape = {"n_embd": 128, "n_layer": 4, "n_head": 4, "vocab_size": 384, "bos_token_id": 1, "eos_token_id": 1}
        model = auto_class.from_config(transformers.GPT2Config(**shape))
    elif args.unsharded:
        model = auto_class.from_pretrained(args.model, dtype=torch.float32)
    else:
        model = zeroshard.hf.from_pretrained(auto_class, args.model, dtype=torch.float32)
    if args.lora:
        torch.manual_seed(0)
        model = peft.get_peft_model(model, peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear"))
    return model.eval()  # No dropout, so that the result does not depend on the number of ranks.


def rank_and_ranks():
    return (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)


@torch.no_grad()
def held_out_loss(model, sequences, device):
    rank, ranks = rank_and_ranks()
    total = torch.zeros((), device=device)
    for sequence in sequences[rank::ranks].to(device):
        total += model(sequence[None], labels=sequence[None]).loss
    if ranks > 1:
        dist.all_reduce(total)
    return total.item() / len(sequences)


def say(message):
    if rank_and_ranks()[0] == 0:
        print(message, flush=True)


def main():
    args, text = parse_arguments()
    kind, reason = choose_device(args.device)
    transformers.logging.disable_progress_bar()
    tokenizer = load_tokenizer(args)
    training, held_out = split(text, tokenizer, args)
    model = load_model(args)
    if args.context > getattr(model.config, "max_position_embeddings", args.context):
        raise SystemExit(f"--context can be at most {model.config.max_position_embeddings} for this model.")

    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], args.learning_rate, fused=True)
    if args.unsharded:
        model.to(kind)
    else:
        memory = {"cpu_offloading": args.offload}
        model, optimizer = zeroshard.shard(model, optimizer, stage=3, device=kind, memory=memory)  # the one line
    (rank, ranks), device = rank_and_ranks(), next(model.parameters()).device
    if args.batch_size % ranks:
        raise SystemExit(f"--batch-size must be a multiple of the {ranks} ranks.")
    say(f"Training on {device.type}{reason}. Ranks: {ranks}.")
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

    progress = tqdm(range(done + 1, args.steps + 1), initial=done, total=args.steps, unit="step", disable=rank != 0)
    for step in progress:
        rows = torch.arange((step - 1) * args.batch_size, step * args.batch_size) % len(training)
        batch = training[rows[rank::ranks]].to(device)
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
    zeroshard.export(final, args.output / "model")  # A tensor at a time, so no rank holds the whole model.
    if rank == 0:
        for part in (final.config, final.generation_config, tokenizer):
            part.save_pretrained(args.output / "model")
    if ranks > 1:
        dist.barrier()
    say(f"The model is in {str(args.output / 'model')!r}")


if __name__ == "__main__":
    main()
