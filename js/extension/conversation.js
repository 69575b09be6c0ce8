import { INotebookTracker } from "@jupyterlab/notebook";
import { applyUpdate, keepUnfinished } from "./output-updates.js";
import { PageReporter } from "./page-report.js";

const GONE = ["restarting", "autorestarting", "dead"];

/**
 * @param {import("./page-report.js").Context} context
 * @param {import("@jupyterlab/services").Contents.IManager} files
 */
function follow(context, files) {
  const { model, sessionContext: session } = context;
  new PageReporter(context, files);
  session.iopubMessage.connect((_, message) => {
    if (message.header.msg_type === "update_display_data") applyUpdate(model, message.content);
  });
  session.statusChanged.connect((_, status) => {
    if (GONE.includes(status)) keepUnfinished(model);
  });
  session.kernelChanged.connect((_, { oldValue }) => {
    if (oldValue) keepUnfinished(model);
  });
}

/** @type {import("@jupyterlab/application").JupyterFrontEndPlugin<void>} */
export const conversation = {
  id: "mlx-notebook:conversation",
  description: "Tells the kernel the order of cells, and keeps replies in step with it.",
  autoStart: true,
  requires: [INotebookTracker],
  activate(app, /** @type {INotebookTracker} */ tracker) {
    // Several views of one notebook share a context, and with it one connection to the kernel.
    const followed = new WeakSet();
    /** @param {import("@jupyterlab/notebook").NotebookPanel} panel */
    const add = ({ context }) => {
      if (!followed.has(context)) follow(context, app.serviceManager.contents);
      followed.add(context);
    };
    tracker.forEach(add);
    tracker.widgetAdded.connect((_, panel) => add(panel));
  },
};
