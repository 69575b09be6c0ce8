// Inlined in each %chat inspect output, so it works with no kernel.
import { element } from "./dom.js";

/** @param {HTMLElement} reply */
function enhance(reply) {
  const tokens = /** @type {HTMLElement[]} */ ([...reply.querySelectorAll(".mlxn-token")]);
  const panel = element("div", { class: "mlxn-alternatives", role: "group", "aria-live": "polite" });
  const said = element("div", { role: "status", style: "font-size:12px" });
  const cell = element("textarea", { class: "mlxn-branch", readonly: "", rows: "3", "aria-label": "Branch cell" });
  cell.hidden = true;
  reply.after(panel, said, cell);
  let current = 0;
  // A clicked token stays chosen while the pointer crosses others on its way to the panel.
  let pinned = false;

  /** @param {number} at */
  function choose(at) {
    tokens[current].classList.remove("mlxn-current");
    tokens[current].tabIndex = -1;
    const token = tokens[(current = at)];
    token.classList.add("mlxn-current");
    token.tabIndex = 0;
    /** @type {[string, string, string][]} */
    const top = JSON.parse(token.dataset.top ?? "[]");
    const buttons = top.map(([text, chance, typed]) => {
      const button = element("button", { type: "button" }, `${JSON.stringify(text)} ${chance}`);
      button.onclick = () => branch(at, typed);
      return button;
    });
    panel.replaceChildren(`${JSON.stringify(token.textContent)} had ${token.dataset.chance}. Branch with:`, ...buttons);
  }

  /**
   * @param {number} at
   * @param {string} typed
   */
  function branch(at, typed) {
    const before = tokens.slice(0, at).map((token) => token.dataset.typed);
    cell.value = [reply.dataset.head, ...before, typed, reply.dataset.tail].join("");
    cell.hidden = false;
    cell.select();
    said.textContent = "Copy this into a new cell.";
    navigator.clipboard?.writeText(cell.value).then(
      () => (said.textContent = "Copied. Paste it into a new cell."),
      () => {},
    );
  }

  tokens.forEach((token, at) => {
    token.tabIndex = at ? -1 : 0;
    token.removeAttribute("title");
    token.onmouseenter = () => pinned || choose(at);
    token.onfocus = () => {
      pinned = true;
      choose(at);
    };
    token.onblur = () => (pinned = false);
    token.onkeydown = (event) => {
      const step = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
      if (!step) return;
      tokens[at + step]?.focus();
      event.preventDefault();
      event.stopPropagation();
    };
  });
}

for (const reply of document.querySelectorAll(".mlxn-tokens:not([data-ready])")) {
  reply.setAttribute("data-ready", "");
  enhance(/** @type {HTMLElement} */ (reply));
}
