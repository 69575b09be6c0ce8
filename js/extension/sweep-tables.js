// Gives every saved sweep's table its sorting, filter and pages: after a reload or a move, and in a reopened file.
import { INotebookTracker } from "@jupyterlab/notebook";
import { SweepTable } from "../src/sweep-table.js";

/** @param {import("@jupyterlab/notebook").NotebookPanel} panel */
function watch(panel) {
  const tables = panel.node.getElementsByClassName("mlxn-table");
  const addControls = () => {
    for (const table of tables) {
      if (table instanceof HTMLElement && !("hasControls" in table)) {
        new SweepTable(table, () => panel.sessionContext.session?.kernel);
      }
    }
  };
  const observer = new MutationObserver(addControls);
  observer.observe(panel.node, { childList: true, subtree: true });
  panel.disposed.connect(() => observer.disconnect());
  addControls();
}

/** @type {import("@jupyterlab/application").JupyterFrontEndPlugin<void>} */
export const sweepTables = {
  id: "mlx-notebook:sweep-tables",
  description: "Sorts, filters and pages the tables of sweeps.",
  autoStart: true,
  requires: [INotebookTracker],
  activate(_app, /** @type {INotebookTracker} */ tracker) {
    tracker.forEach(watch);
    tracker.widgetAdded.connect((_, panel) => watch(panel));
  },
};
