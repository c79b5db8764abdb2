"""The targets that comparisons are held to. One whose contenders have not all run is left out."""

from collections.abc import Iterator
from itertools import pairwise

from benchmarks.contenders import CONTENDERS, STAGES, UNSYNCHRONISED
from benchmarks.results import Figure, Result, Row, figure

LOSS_TOLERANCE = 1e-4
TRANSPORTS = ("shm", "net")


def label(name: str) -> str:
    return CONTENDERS[name].label


def loss_reference(result: Result) -> str | None:
    """DDP, or failing that any contender whose ranks share their gradients."""
    return next(
        (name for name in ("ddp", *result.measured) if name in result.measured and name not in UNSYNCHRONISED), None
    )


def losses_agree(result: Result) -> Iterator[Figure]:
    rows, reference = result.measured, loss_reference(result)
    drifts = [row.drift_from(rows[reference]) for name, row in rows.items() if name not in (*UNSYNCHRONISED, reference)]
    if drifts:
        worst = next((drift for drift in drifts if drift != drift), max(drifts))  # A NaN is the worst.
        yield figure(f"Largest relative difference from the loss of {label(reference)}", worst, "≤", LOSS_TOLERANCE)


def core_speed(rows: dict[str, Row]) -> Iterator[Figure]:
    for stage in STAGES:
        if (name := f"zs{stage}-shm") in rows:
            yield figure(f"{label(name)}: step over the step with no communication", rows[name].ratio, "≤", 1.05)
    for name, bound in (("zs3-shm", 1.9), ("zs3-net", 1.5)):
        if {name, "fsdp2", "deepspeed3"} <= rows.keys():
            speed = min(rows["fsdp2"].ratio, rows["deepspeed3"].ratio) / rows[name].ratio
            yield figure(f"{label(name)}: speed over the faster of FSDP2 and DeepSpeed stage 3", speed, "≥", bound)
    for name in ("zs1-net", "zs2-net"):
        if {name, "ddp-zero"} <= rows.keys():
            yield figure(
                f"{label(name)}: step over {label('ddp-zero')}", rows[name].ratio / rows["ddp-zero"].ratio, "≤", 1
            )
    for name, row in rows.items():
        if row.clip_share is not None:
            yield figure(f"{label(name)}: `clip_grad_norm_` adds, % of a step", 100 * row.clip_share, "≤", 3)


def core_memory(rows: dict[str, Row]) -> Iterator[Figure]:
    for transport in TRANSPORTS:
        one, two, three = (f"zs{stage}-{transport}" for stage in STAGES)
        goals = [(name, "the stage before", (before,), "<", 1) for before, name in pairwise((one, two, three))]
        goals.append((two, "FairScale's", ("fairscale",), "<", 1))
        goals.append(
            (three, "the smallest of FSDP2 and DeepSpeed stage 3", ("fsdp2", "fsdp2-keep", "deepspeed3"), "≤", 0.55)
        )
        for name, words, others, relation, bound in goals:
            if {name, *others} <= rows.keys():
                share = rows[name].peak_bytes / min(rows[other].peak_bytes for other in others)
                yield figure(f"{label(name)}: peak memory over {words}", share, relation, bound)


def core_traffic(result: Result) -> Iterator[Figure]:
    one_way = 4 * result.parameters * (result.ranks - 1) / result.ranks
    for name, row in result.measured.items():
        if (sent := row.runs[-1].bytes_per_step) is None:
            continue
        if CONTENDERS[name].stage == 3:
            yield figure(f"{label(name)}: bytes sent over 3P(N-1)/N", sent / (3 * one_way), "≤", 1)
        else:
            yield figure(
                f"{label(name)}: bytes sent differ from 2P(N-1)/N by, %", 100 * abs(sent / (2 * one_way) - 1), "≤", 2
            )


def no_peer_is_better(rows: dict[str, Row]) -> Iterator[Figure]:
    """At each stage, zeroshard on the transport that it would choose against the best peer of that stage."""
    for stage in STAGES:
        name = next((name for transport in TRANSPORTS if (name := f"zs{stage}-{transport}") in rows), None)
        peers = [peer for peer in rows if CONTENDERS[peer].stage == stage and not CONTENDERS[peer].ours]
        if name and peers:
            for words, measure in (("step", "ratio"), ("peak memory", "peak_bytes")):
                value, best = min((getattr(rows[peer], measure), peer) for peer in peers)
                share = getattr(rows[name], measure) / value
                yield figure(f"{label(name)}: {words} over the best peer's ({label(best)})", share, "≤", 1)


def host_offload(rows: dict[str, Row]) -> Iterator[Figure]:
    if (own := rows.get("zs3-offload")) and (peer := rows.get("fsdp2-offload")):
        yield figure("Host offload: speed over FSDP2's", peer.ratio / own.ratio, "≥", 1.3)
        yield figure("Host offload: device memory over FSDP2's", own.peak_bytes / peer.peak_bytes, "≤", 1)


def targets(result: Result) -> Iterator[Figure]:
    rows = result.measured
    yield from (figure for figure in result.figures if figure.relation)
    yield from losses_agree(result)
    if result.name == "core":
        yield from core_speed(rows)
        yield from core_memory(rows)
        yield from core_traffic(result)
    yield from no_peer_is_better(rows)
    yield from host_offload(rows)
