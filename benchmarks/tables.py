"""The Markdown tables of the results, and the blocks of the docs that hold them."""

import re
from importlib import import_module

from benchmarks.runner import load_results

LATENCY_COLUMNS = {
    "ms, batch 1": "{ms_1:.1f}",
    "ms, batch 16": "{ms_16:.0f}",
    "Speed-up": "{speedup:.2f}×",
    "Reported": "{reported_speedup:.2f}×",
}
_BLOCK = re.compile(r"(<!-- results: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)


def load_suite(name):
    return import_module(f"benchmarks.suites.{name}")


def load_suite_results(results_directory, name):
    """Return the results of the suite `name` by case and side."""
    return {
        case_name: load_results(results_directory, f"{name}/{case_name}", case)
        for case_name, case in load_suite(name).CASES.items()
    }


def list_comparable_rows(sides):
    """Return (side, row) for the rows that were timed in one run with the side "prunus"."""
    timing = sides.get("prunus", {}).get("timing")
    return [
        (side, row)
        for side, result in sides.items()
        for row in result["rows"]
        if timing and result.get("timing") == timing and "ms_1" in row
    ]


def format_table(header, rows):
    lines = (header, ["---"] * len(header), *rows)
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def format_cell(template, row):
    """Return `template` filled from `row`, or an empty string if `row` lacks one of its keys."""
    try:
        return template.format_map(row)
    except KeyError:
        return ""


def format_commit(result):
    return result["commit"] + (f" ({result['release']})" if "release" in result else "")


def is_comparable_pair(sides):
    """Return whether `sides` has two results, from the same machine and release."""
    origins = {(format_machine(result), result.get("release")) for result in sides.values()}
    return len(sides) == 2 and len(origins) == 1


def format_machine(result):
    """Return the device and thread count of `result`, and those of its timing if they differ."""
    descriptions = (
        each.get("gpu") or " × ".join(str(each[key]) for key in ("threads", "cpu") if key in each)
        for each in (result, result.get("timing", result))
    )
    return "; timed on ".join(dict.fromkeys(descriptions))


def format_suite(results_directory, name, case_names=None):
    """Return the table of the suite `name`, with only `case_names` if given, and its summary."""
    suite, results = load_suite(name), load_suite_results(results_directory, name)
    results = {case_name: results[case_name] for case_name in case_names or results}
    lines = []
    for case_name, sides in results.items():
        case, case_lines = suite.CASES[case_name], []
        for result in sides.values():
            for row in result["rows"]:
                values = {key: result[key] for key in result.keys() & {"peak_gb"}}
                cells = [format_cell(each, values | row) for each in suite.COLUMNS.values()]
                case_lines.append(
                    [row["name"], *cells, format_commit(result), format_machine(result)]
                )
        if missing := [side for side in case.sides if side not in sides]:
            label = f"{', '.join(missing)}: not measured" if sides else "not measured"
            case_lines.append([f"*{label}*", *[""] * (len(suite.COLUMNS) + 2)])
        lines += [[case.title * (index == 0), *cells] for index, cells in enumerate(case_lines)]
    table = format_table(["Case", "Side", *suite.COLUMNS, "Commit", "Machine"], lines)
    summary = suite.format_summary(results) if hasattr(suite, "format_summary") else ""
    return f"{table}\n\n{summary}".strip()


def update_page(path, results_directory):
    """Regenerate each block from `<!-- results: SUITE -->` to `<!-- end -->` in the file `path`."""
    text = path.read_text("utf-8")
    updated = _BLOCK.sub(
        lambda block: f"{block[1]}{format_suite(results_directory, block[2])}\n{block[3]}", text
    )
    if updated != text:
        path.write_text(updated, "utf-8")
