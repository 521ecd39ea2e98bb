"""Writes the tables and the chart of docs/benchmarks.md from the JSON in docs/figures."""

import functools
import json
import re
from pathlib import Path

DOCS = Path(__file__).parents[2] / "docs"
PAGE = DOCS / "benchmarks.md"
DENSE = "cuDNN dense"  # a yardstick, which does another job


def load(name):
    return json.loads((DOCS / "figures" / f"{name}.json").read_text())


def times(values):
    return " / ".join(f"{value:.0f}" if value >= 100 else f"{value:.3g}" for value in values)


def ratios(top, bottom):
    found = [a / b for a, b in zip(top, bottom, strict=False)]
    return " / ".join(f"{ratio:.{2 if ratio < 2 else 1 if ratio < 10 else 0}f}" for ratio in found)


def best(peers):
    """Gives the name and the times of the peer that is quickest over the whole row."""
    return min(peers.items(), key=lambda peer: peer[1][-1], default=None)


def timed_peers(row):
    return {name: peer["ms"] for name, peer in row["peers"].items() if name != DENSE}


def against(peers, row):
    peer = best(peers)
    return f"{peer[0]} {times(peer[1])} ({ratios(peer[1], row['ours']['ms'])}x)" if peer else ""


def table(header, lines):
    return "\n".join("| " + " | ".join(line) + " |" for line in [header, ["---"] * len(header), *lines])


def gpu_table(card):
    def line(row):
        ours = [
            f"**{times([a])}**" if a > b else times([a])
            for a, b in zip(row["ours"]["ms"], row["target"], strict=True)
        ]
        peers = against(timed_peers(row), row), against(row["recorded"], row)
        return [row["name"], row["description"], " / ".join(ours), times(row["target"]), *peers]

    header = ["row", "workload", "nearops", "target", "best peer, same run", "best peer, separate run"]
    return table(header, map(line, load(card)["rows"]))


def dense_table():
    lines = [
        [row["name"], against({DENSE: row["peers"][DENSE]["ms"]}, row)]
        for row in load("further")["rows"]
        if DENSE in row["peers"]
    ]
    return table(["row", "the same arithmetic"], lines)


def losses_table():
    lost = [
        [row["description"], times(row["ours"]["ms"]), against(timed_peers(row), row)]
        for row in load("sweep")["rows"]
        if any(
            a < 1.1 * b
            for peer in timed_peers(row).values()
            for a, b in zip(peer, row["ours"]["ms"], strict=True)
        )
    ]
    return table(["workload", "nearops", "peer"], lost)


def cpu_table():
    lines = [
        [
            row["name"],
            times(row["ours"]["ms"]),
            "; ".join(against({name: ms}, row) for name, ms in timed_peers(row).items()),
        ]
        for row in load("cpu")["rows"]
    ]
    return table(["row", "nearops", "peers"], lines)


def host_table():
    lines = [
        [f"`{name}`", *(f"{value:.0f}" for value in values)]
        for name, values in load("sweep")["host_us"].items()
    ]
    return table(["operator", "without gradients", "with"], lines)


def models_table():
    def figures(result):
        return f"{times([result['ms']])} ms, {result['megabytes'] / 1000:.1f} GB"

    def line(name, nearops, **others):
        beside = [f"{way} {figures(x)} ({ratios([x['ms']], [nearops['ms']])}x)" for way, x in others.items()]
        return [name, figures(nearops), "; ".join(beside)]

    return table(["model", "nearops", "other formulations"], [line(**row) for row in load("models")["rows"]])


def filled(text):
    """Gives the page with a fresh table between each pair of markers."""
    tables = {"losses": losses_table, "cpu": cpu_table, "host": host_table, "dense": dense_table}
    tables |= {"models": models_table}
    tables |= {card: functools.partial(gpu_table, card) for card in ("h100", "further")}
    return re.sub(
        r"(<!-- (\w+) -->\n).*?(<!-- end -->)",
        lambda m: f"{m[1]}\n{tables[m[2]]()}\n\n{m[3]}",
        text,
        flags=re.S,
    )


def draw_chart():
    from matplotlib.figure import Figure

    rows = [row for row in load("h100")["rows"] if row["peers"] or row["recorded"]]
    figure = Figure(figsize=(11, 4.2), layout="constrained")
    axes = figure.subplots()
    for offset, label, peers in [
        (-0.2, "timed in the same run", timed_peers),
        (0.2, "from a separate run on the same model of card", lambda row: row["recorded"]),
    ]:
        bars = [
            (i + offset, best(peers(row))[1][-1] / row["ours"]["ms"][-1])
            for i, row in enumerate(rows)
            if peers(row)
        ]
        axes.bar(
            [x for x, _ in bars], [ratio - 1 for _, ratio in bars], 0.4, bottom=1, label=f"best peer {label}"
        )
    axes.set_yscale("log")
    axes.set_yticks(ticks := [1, 2, 5, 10, 20, 50], [f"{tick}x" for tick in ticks])
    axes.set_xticks(range(len(rows)), [row["name"] for row in rows], rotation=60, ha="right")
    axes.set_title("Speed of nearops over its peers on an H100, with the backward pass where there is one")
    axes.margins(x=0.01)
    figure.legend(loc="outside lower center", ncols=2)
    figure.savefig(DOCS / "figures" / "h100.png", dpi=100)


if __name__ == "__main__":
    PAGE.write_text(filled(PAGE.read_text()))
    draw_chart()
