import { LiveView } from "./live-view.js";

/** @typedef {{setup: import("./protocol.js").Setup}} Model */

const BUSY_MILLISECONDS = 200;

/**
 * A widget's messages wait while a cell runs, but those on the control channel do not. See views/live_view.py.
 *
 * @param {import("@anywidget/types").AnyModel<any>} model
 */
function stopWhileBusy(model) {
  const kernel = /** @type {any} */ (model.widget_manager)?.kernel;
  const header = {
    msg_type: "mlx_notebook_stop",
    msg_id: `stop-${Math.random()}`,
    session: kernel?.clientId,
    username: "",
    date: new Date().toISOString(),
    version: "5.3",
  };
  const content = { id: model.get("setup").id };
  kernel?.sendControlMessage?.({ channel: "control", header, parent_header: {}, metadata: {}, content, buffers: [] });
}

export default () => {
  /** @type {LiveView} */
  let view;
  return {
    // The view belongs to the model: it must hear the ending even after its output is replaced.
    /** @type {import("@anywidget/types").Initialize<Model>} */
    initialize({ model }) {
      view = new LiveView(model.get("setup"), (type) => {
        try {
          model.send({ type });
          if (type === "stop") setTimeout(() => view.hasEnded || stopWhileBusy(model), BUSY_MILLISECONDS);
        } catch {
          // The kernel has already closed the widget.
        }
      });
      model.on("msg:custom", (message) => view.receive(message));
      // ipywidgets sends this when it loses the kernel, as on a restart.
      model.on("comm_live_update", () => view.kernelGone());
    },
    /** @type {import("@anywidget/types").Render<Model>} */
    render({ el }) {
      view.mount(el);
    },
  };
};
