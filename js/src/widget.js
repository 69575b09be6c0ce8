import { LiveView } from "./live-view.js";

/** @typedef {{setup: import("./protocol.js").Setup}} Model */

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
