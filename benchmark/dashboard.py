"""Save a Weights & Biases workspace with the panels of plot.py, grouped by environment and algorithm.

    python benchmark/dashboard.py --wandb-entity my-team --env-id Humanoid-v5

It needs `wandb login` and a project with tracked runs. Each call saves a new view, and prints its address.
"""

import argparse
import sys

import wandb_workspaces.reports.v2 as panels
import wandb_workspaces.workspaces as workspaces

STEP = "global_step"
BOUNDS = ["pac_bayes/q_value", "pac_bayes/empirical_return", "certificate/lower_bound", "pac_bayes/paper_bound"]


def curves(title: str, *metrics: str) -> panels.LinePlot:
    return panels.LinePlot(title=title, x=STEP, y=list(metrics), groupby_aggfunc="mean", groupby_rangefunc="stderr")


def workspace(entity: str, project: str, env_id: str | None = None) -> workspaces.Workspace:
    sections: dict[str, list] = {
        "Returns": [
            curves("Return in training (bands: one standard error)", "charts/episodic_return"),
            panels.BarPlot(title="The saved policy", metrics=["final/mean_return", "final/lower_bound"]),
        ],
        "Bounds": [
            curves("Bounds, and Q, which looks further ahead and may hold an entropy bonus", *BOUNDS),
            curves("Mixing time", "pac_bayes/mixing_time"),
            panels.ScatterPlot(
                title="Mixing time and the bound's gap, in each run's last cycle",
                x="pac_bayes/mixing_time",
                y="pac_bayes/uncertainty_term",
                log_x=True,
                log_y=True,
            ),
        ],
    }
    return workspaces.Workspace(
        entity=entity,
        project=project,
        name=f"PB-SAC on {env_id}" if env_id else "PB-SAC",
        sections=[workspaces.Section(name=name, panels=content, is_open=True) for name, content in sections.items()],
        settings=workspaces.WorkspaceSettings(x_axis=STEP, max_runs=50),
        runset_settings=workspaces.RunsetSettings(
            groupby=[workspaces.Config("env_id"), workspaces.Config("exp_name")],
            filters=f"Config('env_id') == {env_id!r}" if env_id else "",  # the library's own filters do not quote
        ),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--wandb-entity", required=True, help="W&B user or team")
    parser.add_argument("--wandb-project-name", default="pb-sac")
    parser.add_argument("--env-id", help="show only this environment; returns differ widely in scale")
    args = parser.parse_args()
    view = workspace(args.wandb_entity, args.wandb_project_name, args.env_id)
    try:
        view.save()
    except Exception as error:
        sys.exit(f"error: W&B did not save the workspace: {error}\nCheck the network, `wandb login` and the names.")


if __name__ == "__main__":
    main()
