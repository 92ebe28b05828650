"""The workspace that wandb opens on. It is saved once, and from then on it is the user's."""

import hashlib
import io
from collections.abc import Sequence
from contextlib import redirect_stderr
from typing import Any

import wandb
import wandb_workspaces.reports.v2 as panels
import wandb_workspaces.workspaces as spaces
from wandb_workspaces.workspaces.internal import execute_graphql

from cogexp.core.loggers.logger import View

_RATE = "optimizer.lr"
_MOST_CURVES = 50
# `Workspace.from_url` raises ValueError both for a missing view and for one that it cannot parse.
_LOOK_UP = """
query View($entity: String, $project: String, $name: String) {
    project(entityName: $entity, name: $project) {
        allViews(viewType: "project-view", viewName: $name) { edges { node { id } } }
    }
}
"""


def view_url(entity: str, project: str, view: View, charts: Sequence[Any]) -> str:
    """Saves the view unless the project has it. `charts` are the specs of its `wandb.plot`s."""
    workspace = _workspace(entity, project, view, charts)
    # Named by what it shows, so that it is found whatever the user has since called it.
    shown = repr([view.metric, *view.keys, *view.plots])
    name = workspace._internal_name = f"nw-cogexp{hashlib.sha256(shown.encode()).hexdigest()[:8]}-v"
    asked = {"entity": entity, "project": project, "name": name}
    found = execute_graphql(wandb.Api(), _LOOK_UP, asked).get("project")
    if not (found and found["allViews"]["edges"]):
        with redirect_stderr(io.StringIO()):  # it would print the link too
            workspace.save()
    return str(workspace.url)


def _workspace(entity: str, project: str, view: View, charts: Sequence[Any]) -> Any:
    figures = ["gguf/size_mb", f"gguf/{view.metric}"]
    axes = [
        panels.ParallelCoordinatesPlotColumn(panels.Config(key), key, log=key == _RATE)
        for key in view.keys
    ]
    axes += [panels.ParallelCoordinatesPlotColumn(panels.SummaryMetric(key)) for key in figures]
    sections = {
        "Which file to ship": [
            panels.CustomChart(
                query={"summaryTable": {"tableKey": chart.table_key}},
                chart_name=chart.spec_name,
                chart_fields={role: column for role, column in chart.fields.items() if column},
                chart_strings=chart.string_fields,
            )
            for chart in charts
        ],
        "Which setting matters": [
            panels.ParallelCoordinatesPlot(title=f"Settings against {view.title}", columns=axes),
            panels.MediaBrowser(media_keys=["charts/quality_and_size", "charts/heat_map"]),
        ],
        "How training went": [
            *(
                panels.LinePlot(
                    title=f"{title} by learning rate",
                    x="step",
                    y=[key],
                    groupby=panels.Config(_RATE),
                )
                for key, title in (("train/loss", "Training loss"), ("eval/loss", "Held-out loss"))
            ),
            panels.LinePlot(title="Reward", x="step", y=["train/reward"]),
            panels.LinePlot(title="Distillation loss", x="step", metric_regex="^distill/"),
        ],
    }
    columns = ["pick/name", "pick/level", "pick/size_mb", f"pick/{view.metric}", "pick/split"]
    return spaces.Workspace(
        entity=entity,
        project=project,
        name=f"cogexp: {view.title} by {', '.join(key.rpartition('.')[2] for key in view.keys)}",
        sections=[
            spaces.Section(name, some, is_open=True) for name, some in sections.items() if some
        ],
        settings=spaces.WorkspaceSettings(x_axis="step", max_runs=_MOST_CURVES),
        runset_settings=spaces.RunsetSettings(pinned_columns=[f"summary:{x}" for x in columns]),
    )
