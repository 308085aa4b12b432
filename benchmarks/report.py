"""Sets each case beside its peers and its floor: in tables, plots and headlines."""

import json
import math
from dataclasses import asdict, dataclass, field
from statistics import geometric_mean

OURS = "fastbdl"
NEAR_FLOOR = 1.4


@dataclass
class Result:
    seconds: float
    memory: int | None  # the most bytes that the call adds, its result included
    error: float | None  # against float64


@dataclass
class Case:
    name: str
    section: str
    goal: float = math.nan  # the speed-up over the fastest peer that meets the target
    floor: float = 0.0
    results: dict = field(default_factory=dict)

    @property
    def peers(self):
        return {name: result for name, result in self.results.items() if name != OURS}

    @property
    def speedup(self):
        times = [peer.seconds for peer in self.peers.values()]
        return min(times) / self.results[OURS].seconds if times else None

    @property
    def excess(self):
        return self.results[OURS].seconds / self.floor if self.floor else None

    @property
    def is_met(self):
        return (self.speedup or 0) >= self.goal or (self.excess or math.inf) <= NEAR_FLOOR


def _number(value):
    return f"{value:,.0f}" if value >= 1000 else f"{value:.3g}"


def _cell(result):
    error = "" if result.error is None else f" ({result.error:.0e})"
    return _number(result.seconds * 1e3) + error


def _megabytes(result):
    return "" if result.memory is None else f"{result.memory / 1e6:,.0f}"


def _table(header, rows):
    return [f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows]]


def table(cases):
    header = ["case", OURS, "peers", "floor", "speed-up", "over floor", "target", "MB", "peer's MB"]
    rows = []
    for case in cases:
        ours, peers = case.results[OURS], case.peers
        fastest = min(peers.values(), key=lambda peer: peer.seconds, default=None)
        verdict = "met" if case.is_met else "missed" if peers else ""
        rows.append(
            [
                case.name,
                _cell(ours),
                ", ".join(f"{name} {_cell(peer)}" for name, peer in peers.items()),
                _number(case.floor * 1e3) if case.floor else "",
                f"{case.speedup:.1f}x" if peers else "",
                f"{case.excess:.2f}x" if case.floor else "",
                verdict and f"{verdict} ({case.goal:.2g}x)",
                _megabytes(ours),
                _megabytes(fastest) if peers else "",
            ]
        )
    return _table(header, rows)


def _sections(cases):
    sections = {}
    for case in cases:
        sections.setdefault(case.section, []).append(case)
    return sections


def headlines(cases):
    rows = []
    for name, members in _sections(case for case in cases if case.peers).items():
        gains = [case.speedup for case in members]
        figures = [f"{gain:.1f}x" for gain in (geometric_mean(gains), min(gains), max(gains))]
        rows.append([name, *figures, f"{sum(case.is_met for case in members)} of {len(members)}"])
    return _table(["against the fastest peer", "geometric mean", "least", "most", "met"], rows)


def _plot(cases, title, path):
    from matplotlib.figure import Figure

    figure = Figure((9, 1.3 + 0.25 * len(cases)), layout="constrained")
    axes = figure.subplots()
    names = dict.fromkeys([OURS, *(name for case in cases for name in case.results)])
    for name in names:
        times = [c.results[name].seconds * 1e3 if name in c.results else math.nan for c in cases]
        axes.plot(times, range(len(cases)), "D" if name == OURS else "o", label=name, alpha=0.8)
    if any(case.floor for case in cases):
        floors = [case.floor * 1e3 or math.nan for case in cases]
        axes.plot(floors, range(len(cases)), "k|", markersize=12, label="floor")
    axes.set_yticks(range(len(cases)), [case.name for case in cases], fontsize=8)
    axes.set(xscale="log", xlabel="ms", title=title, ylim=(len(cases) - 0.5, -0.5))
    axes.grid(axis="y", alpha=0.3)
    figure.legend(loc="outside lower center", ncols=len(names) + 1, fontsize=8, frameon=False)
    figure.savefig(path, dpi=110)


def write(cases, machine, folder):
    """`report.md` with a plot for each section, and the same figures in `report.json`."""
    folder.mkdir(parents=True, exist_ok=True)
    lines = ["# Benchmarks", "", machine, "", *headlines(cases), ""]
    lines += ["Times are medians in ms, with the error against float64 in brackets.", ""]
    for name, members in _sections(cases).items():
        picture = name.replace(" ", "_") + ".png"
        _plot(members, name, folder / picture)
        lines += [f"## {name}", "", f"![{name}]({picture})", "", *table(members), ""]
    (folder / "report.md").write_text("\n".join(lines))
    content = {"machine": machine, "cases": [asdict(case) for case in cases]}
    (folder / "report.json").write_text(json.dumps(content, indent=1))
