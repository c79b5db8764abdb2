"""Results as Markdown tables."""

from collections.abc import Iterable, Iterator, Sequence

from benchmarks.contenders import CONTENDERS
from benchmarks.memory import MIB
from benchmarks.results import Figure, Result
from benchmarks.targets import loss_reference, targets


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(line) + " |" for line in lines)


def number(value: float) -> str:
    return f"{value:.0f}" if abs(value) >= 1000 else f"{value:.4g}"


def plain(text: str) -> str:
    """A rank's error, safe inside a code span in a table cell."""
    return "".join(character if character.isprintable() and character not in "`|" else " " for character in text[:120])


def by_stage(result: Result) -> list[str]:
    """The result's contenders, grouped by stage with zeroshard first in each."""
    names = (name for name in CONTENDERS if name in result.rows)
    return sorted(names, key=lambda name: (CONTENDERS[name].stage, not CONTENDERS[name].ours))


def contender_rows(result: Result) -> Iterator[list[str]]:
    reference = result.rows.get(loss_reference(result))
    steps_of_all = min((len(run.losses) for row in result.measured.values() for run in row.runs), default=0)
    for name in by_stage(result):
        row, contender = result.rows[name], CONTENDERS[name]
        start = [f"**{contender.label}**" if contender.ours else contender.label, str(contender.stage or "")]
        if not row.runs:
            yield [*start, f"failed: `{plain(row.error)}`" if row.error else "not run", *[""] * 7]
            continue
        sent = row.runs[-1].bytes_per_step
        yield [
            *start,
            f"{row.ratio:.2f}",
            "{:.2f} to {:.2f}".format(*row.interval),
            f"{len(row.quiet_steps)} of {len(row.steps)}",
            f"{row.seconds:.3f}",
            f"{row.peak_bytes / MIB:.0f}",
            "" if sent is None else f"{sent / MIB:.1f}",
            f"{row.runs[-1].losses[steps_of_all - 1]:.4f}",
            f"{row.drift_from(reference):.0e}" if reference else "",
        ]


def figure_row(figure: Figure) -> list[str]:
    if figure.relation is None:
        return [figure.name, number(figure.value), "", ""]
    return [
        figure.name,
        number(figure.value),
        f"{figure.relation} {number(figure.bound)}",
        "yes" if figure.met else "**no**",
    ]


def section(result: Result) -> Iterator[str]:
    size = f" {result.parameters / 1e6:.1f}M parameters in {result.tensors} tensors." if result.parameters else ""
    yield f"## {result.name}"
    yield f"{result.setup}{size} Measured on {result.date}, on {result.machine}."
    if result.rows:
        header = [
            "",
            "Stage",
            "Step ratio",
            "90% interval",
            "Quiet steps",
            "Step, s",
            "Peak MiB",
            "MiB sent",
            "Loss",
            "Loss drift",
        ]
        yield table(header, contender_rows(result))
    if figures := result.figures or list(targets(result)):
        yield table(["", "Measured", "Target", "Met"], map(figure_row, figures))


def summary(results: dict[str, Result]) -> Iterator[list[str]]:
    for name, result in results.items():
        figures = list(targets(result))
        missed = [f"{figure.name}: {number(figure.value)}" for figure in figures if not figure.met]
        failed = [f"{CONTENDERS[contender].label} failed" for contender, row in result.rows.items() if row.error]
        yield [f"[{name}](#{name})", f"{len(figures) - len(missed)} of {len(figures)}", "; ".join(missed + failed)]


def markdown(results: dict[str, Result]) -> str:
    parts = ["## Targets", table(["Benchmark", "Targets met", "Missed"], summary(results))]
    for result in results.values():
        parts += section(result)
    return "\n\n".join(parts) + "\n"
