/**
 * Call back with the saved output when JupyterLab puts it in place of a live view.
 * What is then added to it stays on the page and out of the notebook file, where nbval would compare it.
 *
 * @param {HTMLElement} view
 * @param {(saved: HTMLElement) => void} callback
 */
export function whenReplaced(view, callback, tries = 20) {
  const area = view.closest(".jp-OutputArea");
  if (!area) {
    // A view is rendered before it is attached. In another front end it is never found.
    if (tries) setTimeout(() => whenReplaced(view, callback, tries - 1), 25);
    return;
  }
  const place = [...area.children].findIndex((child) => child.contains(view));
  const observer = new MutationObserver(() => {
    if (area.contains(view)) return;
    const saved = area.children[place]?.querySelector(".mlxn");
    if (saved || !area.children[place]) observer.disconnect();
    if (saved instanceof HTMLElement) callback(saved);
  });
  observer.observe(area, { childList: true, subtree: true });
}
