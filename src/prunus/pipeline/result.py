"""The return value of `compress`."""

import json
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from torch import nn

from prunus.data.batch import Batch
from prunus.execution.ranks import is_main_process
from prunus.report.page import render_fragment, render_page
from prunus.report.schema import Report
from prunus.report.summary import format_summary
from prunus.report.usage import format_usage
from prunus.runtimes.deployed import DeployedModel
from prunus.serialization.directory import stage_directory
from prunus.serialization.huggingface import guard_save_pretrained
from prunus.serialization.manifest import REPORT_HTML_FILE, REPORT_JSON_FILE
from prunus.serialization.saving import write_model


@dataclass(repr=False, eq=False)
class Result:
    """A compressed model and its measured report.

    `model` is an instance of the original's class. `kept` maps each pruned tensor's name to the
    original indices that remain along each axis. `deployed` runs the model in the selected runtime
    and precision, and is what `report` was measured on. `save` verifies the rebuilt model on
    `example`, and sets `directory` and `usage`, a program that runs the saved result.
    """

    model: nn.Module
    kept: dict[str, dict[int, list[int]]]
    report: Report
    deployed: DeployedModel | None = None
    example: Batch | None = None
    directory: str | None = field(default=None, init=False)
    usage: str | None = field(default=None, init=False)

    def __post_init__(self) -> None:
        if self.deployed is not None and self.deployed.is_eager:
            self.model = self.deployed.model
        guard_save_pretrained(self.model)

    @property
    def met(self) -> bool:
        """Whether every goal was met, as measured on the result."""
        return self.report.met

    def save(self, path: str | Path, overwrite: bool = False) -> None:
        """Atomically write the directory `path`, which `prunus.load` reads. Only rank 0 writes.

        `overwrite` replaces an earlier result, and keeps the files that it did not write.
        """
        if not is_main_process():
            return
        with stage_directory(path, overwrite) as directory:
            export = self.deployed.write_files(directory) if self.deployed else None
            report = self.report
            manifest = write_model(
                self.model,
                directory,
                example=self.example,
                export=export,
                allow_dense_copy="size" not in report.settings,
            )
            report_json = json.dumps(report.to_dict(), indent=1)
            (directory / REPORT_JSON_FILE).write_text(report_json, encoding="utf-8")
            format_code = partial(
                format_usage, self.model, report, manifest, self.example, self.deployed
            )
            page = render_page(report, format_code(f"./{Path(path).resolve().name}"))
            (directory / REPORT_HTML_FILE).write_text(page, encoding="utf-8", errors="replace")
        self.directory, self.usage = str(path), format_code(str(path))

    def __repr__(self) -> str:
        return format_summary(self.report, self.directory, self.usage)

    def _repr_html_(self) -> str:
        return render_fragment(self.report, self.usage)
