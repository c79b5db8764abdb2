"""Results as Markdown tables."""

from collections.abc import Collection, Iterable, Mapping, Sequence

from benchmarks.compare import LOAD
from benchmarks.results import Figure, Result

FIGURE = ["Figure", "Value", "Target", "Met"]


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(line) + " |" for line in lines)


def number(value: float) -> str:
    return f"{value:.0f}" if abs(value) >= 100 else f"{value:.3g}"


def figure_cells(figure: Figure) -> list[str]:
    interval = " ({} to {})".format(*map(number, figure.interval)) if figure.interval else ""
    target = f"{figure.relation} {number(figure.bound)}" if figure.relation else ""
    met = {True: "yes", False: "**no**", None: ""}[figure.met]
    return [figure.name, number(figure.value) + interval, target, met]


def shown(result: Result) -> list[list[str]]:
    """The cells of each figure. A check shows only if it failed."""
    return [figure_cells(figure) for figure in result.figures if not (figure.check and figure.met)]


def targets(results: Iterable[Result]) -> str:
    return table(["Benchmark", *FIGURE], ([result.name, *cells] for result in results for cells in shown(result)))


def contenders(result: Result, without: Collection[str] = ()) -> str:
    columns = list(dict.fromkeys(column for row in result.rows for column in row.values if column not in without))
    rows = ([row.label, *(number(row.values[c]) if c in row.values else "" for c in columns)] for row in result.rows)
    return table(["", *columns], rows)


def markdown(sections: Mapping[str, Sequence[Result]]) -> str:
    parts = ["# Results", "`make bench-report` writes this page. [Benchmarks](benchmarks.md) says how to run them."]
    for title, results in sections.items():
        parts += [f"## {title}"] if results else []
        for result in results:
            parts += [f"### {result.name}", result.method]
            parts += [contenders(result, without=[LOAD])] if result.rows else []
            parts += [table(FIGURE, figures)] if (figures := shown(result)) else []
            parts.append(f"Steps or repeats: {result.steps}. Run on {result.date}, on {result.machine}.")
    return "\n\n".join(parts) + "\n"
