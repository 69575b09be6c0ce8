// JupyterLab routes an update by its display id, and forgets those when a page is reloaded or a cell is moved,
// pasted or restored. The kernel also names the cell, so these functions can still find the output.
import { codeCells, placesIn } from "./cell-outputs.js";

/**
 * @typedef {import("./cell-outputs.js").CodeCell} CodeCell
 * @typedef {import("./cell-outputs.js").Markup} Markup
 * @typedef {import("./cell-outputs.js").Notebook} Notebook
 * @typedef {import("./cell-outputs.js").Place} Place
 */

const WIDGET_TYPE = "application/vnd.jupyter.widget-view+json";

/**
 * @param {Notebook} notebook
 * @param {any} content Of an update_display_data message.
 */
export function applyUpdate(notebook, { data, metadata, transient }) {
  const change = transient?.mlx_notebook;
  const cell = change && codeCells(notebook).find((each) => each.id === change.cell);
  if (!cell) return;
  if (change.marks) setMark(cell, change.marks, change.markup);
  else setOutput(cell, { output_type: "display_data", data, metadata }, change.insert);
}

/**
 * @param {CodeCell} cell
 * @param {any} output
 * @param {boolean} insert Whether to add the output if the cell lacks it.
 */
function setOutput(cell, output, insert) {
  const { id } = output.metadata.mlx_notebook.place;
  const ids = placesIn(cell).map((place) => place?.id);
  const index = ids.indexOf(id);
  if (index >= 0) {
    const shown = cell.outputs.get(index).data;
    // Usually JupyterLab has already made the change, and making it again would close the output's open panels.
    const differs = (/** @type {string} */ type) => JSON.stringify(shown[type]) !== JSON.stringify(output.data[type]);
    if (!Object.keys(output.data).some(differs)) return;
    // JupyterLab would put a new widget in the old one's renderer, which hides itself when the old one closes.
    if (WIDGET_TYPE in output.data) cell.outputs.set(index, { ...output, data: { "text/plain": "" } });
    cell.outputs.set(index, output);
  } else if (insert && cell.executionState !== "running") {
    // The page was reloaded before this run was saved, so any outputs that the cell has are an earlier run's.
    if (!ids.some((other) => other && runOf(other) === runOf(id))) {
      cell.outputs.clear();
      cell.trusted = true;
    }
    cell.outputs.add(output);
  }
}

/** @param {string} id */
function runOf(id) {
  return id.split("-")[0];
}

/**
 * Mark an output that an earlier kernel made, or take its mark off. notebook/views/marking.py does the same for
 * the outputs that the kernel still has.
 *
 * @param {CodeCell} cell
 * @param {Place} wanted
 * @param {Markup | null} markup
 */
function setMark(cell, wanted, markup) {
  const keys = /** @type {const} */ (["id", "source", "follows", "adds"]);
  const index = placesIn(cell).findIndex((place) => place && keys.every((key) => place[key] === wanted[key]));
  if (index < 0) return;
  const output = /** @type {any} */ (structuredClone(cell.outputs.get(index).toJSON()));
  const { data, metadata } = output;
  let [html, text] = [data["text/html"], data["text/plain"]].map((lines) => [lines].flat().join(""));
  /** @type {Markup | undefined} */
  const old = metadata.mlx_notebook.place.mark;
  if (old) [html, text] = [html.slice(old.before.length, -old.after.length), text.slice(0, -old.suffix.length)];
  if (markup) [html, text] = [markup.before + html + markup.after, text + markup.suffix];
  Object.assign(data, { "text/html": html, "text/plain": text });
  delete metadata.mlx_notebook.place.mark;
  if (markup) metadata.mlx_notebook.place.mark = markup;
  cell.outputs.set(index, output);
}

/**
 * After the kernel has gone, put what each live view had shown in its place, so that the notebook saves it.
 * js/src/live-view.js answers the event.
 *
 * @param {Notebook} notebook
 */
export function keepUnfinished(notebook) {
  for (const cell of codeCells(notebook)) {
    placesIn(cell).forEach((place, index) => {
      if (!place?.unfinished) return;
      /** @param {Record<string, string>} data */
      const keep = (data) => cell.outputs.set(index, { output_type: "display_data", data, metadata: {} });
      document.dispatchEvent(new CustomEvent(`mlxn-kernel-gone-${place.id}`, { detail: keep }));
    });
  }
}
