"""Format the results of `benchmarks.speed` as a table and a chart."""

import re
from pathlib import Path

from benchmarks import entrants

DOCS_DIRECTORY = Path(__file__).parent.parent / "docs"
QUIESCE_BUILDERS = (entrants.build_quiesce, entrants.build_quiesce_embedded)
METRIC_TITLES = {
    "burst 5": "CPU ms, 5 steps in bursts",
    "burst 50": "CPU ms, 50 steps in bursts",
    "paced 5": "CPU ms, 5 steps paced",
    "paced 50": "CPU ms, 50 steps paced",
    "plain 5": "CPU ms, 5 steps, no stream",
    "plain 50": "CPU ms, 50 steps, no stream",
    "crowd": "Tasks a second, 200 at once",
    "first token": "ms to the first token",
    "sent": "KB sent, 50 steps",
    "stored": "KB stored, 50 steps",
    "file": "The same, with the empty tables",
    "start": "Seconds to the first request",
}


def _format_number(value):
    return f"{value:,.0f}" if value >= 20 else f"{value:.1f}" if value >= 4 else f"{value:.2f}"


def format_table(results):
    rows = [
        ["", *entrants.DISPLAY_NAMES.values(), "Quiesce ÷ best peer"],
        ["---"] + ["--:"] * (len(entrants.DISPLAY_NAMES) + 1),
    ]
    for key, title in METRIC_TITLES.items():
        best_peer_value = (max if key == "crowd" else min)(
            metrics[key] for builder, metrics in results.items() if builder not in QUIESCE_BUILDERS
        )
        cells = [_format_number(results[builder][key]) for builder in entrants.DISPLAY_NAMES]
        rows.append([title, *cells, f"{results[entrants.build_quiesce][key] / best_peer_value:.2f}"])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def write_docs(table, results):
    import matplotlib.pyplot as plot

    page = DOCS_DIRECTORY / "benchmarks.md"
    page.write_text(re.sub(r"(?s)(<!-- speed -->\n).*?(<!-- /speed -->)", rf"\1{table}\n\2", page.read_text()))
    plot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "quiesce", "font.size": 9})
    figure, panels = plot.subplots(2, 3, figsize=(10, 4.6), sharey=True, layout="constrained")
    for panel, key in zip(panels.flat, ("burst 5", "burst 50", "paced 50", "crowd", "sent", "stored"), strict=True):
        values = [results[builder][key] for builder in entrants.DISPLAY_NAMES]
        colours = ["#0f6f62", "#7fb8af"] + ["#b5bcba"] * (len(values) - 2)
        panel.bar_label(
            panel.barh(list(entrants.DISPLAY_NAMES.values()), values, color=colours),
            map(_format_number, values),
            padding=3,
        )
        panel.set_title(
            METRIC_TITLES[key] + " (more is better)" * (key == "crowd"), loc="left", fontsize=9, weight="bold"
        )
        panel.set(xticks=[], xlim=(0, max(values) * 1.2), frame_on=False)
        panel.tick_params(length=0)
    panels[0, 0].invert_yaxis()
    figure.savefig(DOCS_DIRECTORY / "speed.svg", metadata={"Date": None, "Creator": None})
