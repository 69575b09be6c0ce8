/**
 * What the kernel puts in an output's metadata, under `mlx_notebook.place`. See notebook/views/output.py.
 *
 * @typedef {{kind: string, text: string, before: string, after: string, suffix: string}} Markup
 * @typedef {{id?: string, unfinished?: boolean, mark?: Markup, source?: string, follows?: string, adds?: string}} Place
 * @typedef {import("@jupyterlab/cells").ICodeCellModel} CodeCell
 * @typedef {import("@jupyterlab/notebook").INotebookModel} Notebook
 */

/** @param {Notebook} notebook */
export function codeCells(notebook) {
  return /** @type {CodeCell[]} */ ([...notebook.cells].filter((cell) => cell.type === "code"));
}

/**
 * The place of each of a cell's outputs, or undefined for an output that has none.
 *
 * @param {CodeCell} cell
 * @returns {(Place | undefined)[]}
 */
export function placesIn(cell) {
  return Array.from({ length: cell.outputs.length }, (_, index) => {
    const metadata = /** @type {any} */ (cell.outputs.get(index).metadata);
    return metadata.mlx_notebook?.place;
  });
}
