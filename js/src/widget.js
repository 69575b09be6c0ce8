import { request } from "./control.js";
import { LiveView } from "./live-view.js";

/** @typedef {{setup: import("./protocol.js").Setup}} Model */

// A widget's messages wait while a cell runs. If Stop has had no effect after this long, it goes another way.
const BUSY_MILLISECONDS = 200;

export default () => {
  /** @type {LiveView} */
  let view;
  return {
    // The view belongs to the model: it must hear the ending even after its output is replaced.
    /** @type {import("@anywidget/types").Initialize<Model>} */
    initialize({ model }) {
      const setup = model.get("setup");
      const kernel = () => /** @type {any} */ (model.widget_manager)?.kernel;
      /** @param {string} type */
      const send = (type) => {
        try {
          model.send({ type });
        } catch {
          // The kernel has already closed the widget.
        }
        if (type === "stop") setTimeout(() => view.hasEnded || request(kernel(), { stop: setup.id }), BUSY_MILLISECONDS);
      };
      view = new LiveView(setup, send, kernel);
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
