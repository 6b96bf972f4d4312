"""The README's plot: accuracy against measured latency, for prunus and the peers timed with it."""

from matplotlib.figure import Figure

from benchmarks.suites.fastest import CASES, MAX_DROP, find_rows
from benchmarks.tables import format_machine, list_comparable_rows, load_suite_results


def plot_results(results_directory):
    results = load_suite_results(results_directory, "fastest")
    measured = {name: sides for name, sides in results.items() if find_rows(sides)}
    if not measured:
        raise SystemExit("The plot needs a case of `fastest` with prunus and int8 timed together.")
    figure = Figure(figsize=(max(6.4, 3.3 * len(measured)), 3.3), layout="constrained")
    panels = figure.subplots(1, len(measured), squeeze=False)[0]
    for (name, sides), panel in zip(measured.items(), panels, strict=True):
        own, best, stock = find_rows(sides)
        peers = [r for side, r in list_comparable_rows(sides) if side not in ("original", "prunus")]
        original = own["accuracy"] + own["lost"]
        panel.axhspan(original - MAX_DROP, original, color="0.92", label="within one point")
        for label, rows, style in (
            ("other peers", peers, {"c": "0.6", "s": 14}),
            ("stock int8", [stock], {"c": "0.2", "s": 70, "marker": "s"}),
            ("best peer", [best], {"c": "tab:orange", "s": 45}),
            ("prunus", [own], {"c": "tab:blue", "s": 150, "marker": "*"}),
        ):
            points = [r["ms_1"] for r in rows], [r["accuracy"] for r in rows]
            panel.scatter(*points, label=label, **style)
        machine = format_machine(sides["prunus"]["timing"])
        panel.set_title(f"{CASES[name].title}\n{sides['prunus']['commit']}, {machine}", fontsize=9)
        panel.set(xlabel="ms at batch 1", ylabel="accuracy on test, %", xlim=(0, None))
    handles, labels = panels[0].get_legend_handles_labels()
    figure.legend(handles[::-1], labels[::-1], loc="outside lower center", ncols=5, fontsize=8)
    return figure
