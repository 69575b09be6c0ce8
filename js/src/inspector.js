// This is inlined in each %chat inspect output, so that it works with no kernel.
import { copyText } from "./clipboard.js";
import { element } from "./dom.js";

// The pointer must rest on a token for this long to move the list, so one that it crosses on the way does not.
const REST_MILLISECONDS = 150;

/** @param {HTMLElement} reply */
function enhance(reply) {
  const tokens = /** @type {HTMLElement[]} */ ([...reply.querySelectorAll(".mlxn-token")]);
  const list = element("div", { class: "mlxn-alternatives", role: "group", "aria-live": "polite", dir: "ltr" });
  const said = element("div", { role: "status", style: "font-size:12px" });
  const cell = element("textarea", { class: "mlxn-branch", readonly: "", rows: "3", "aria-label": "Branch cell" });
  list.hidden = cell.hidden = true;
  reply.append(list);
  reply.after(said, cell);
  let current = 0;
  let timer = 0;

  /** Opens the list of a token's alternatives. @param {number} at */
  function choose(at) {
    clearTimeout(timer);
    tokens[current].classList.remove("mlxn-current");
    tokens[current].tabIndex = -1;
    const token = tokens[(current = at)];
    token.classList.add("mlxn-current");
    token.tabIndex = 0;
    /** @type {[name: string, chance: string, typed: string, obstacle: string][]} */
    const top = JSON.parse(token.dataset.top ?? "[]");
    const choices = top.map(([name, chance, typed, obstacle]) => {
      const label = `${JSON.stringify(name)} ${chance}`;
      if (obstacle) return element("span", {}, `${label} (${obstacle})`);
      const button = element("button", { type: "button" }, label);
      button.onclick = () => branch(at, typed);
      return button;
    });
    const offer = top.some(([, , typed]) => typed) ? "Branch with:" : "No branch can start here:";
    list.replaceChildren(`${JSON.stringify(token.dataset.name)} had ${token.dataset.chance}. ${offer}`, ...choices);
    list.style.top = `${token.offsetTop + token.offsetHeight}px`;
    list.hidden = false;
  }

  /** Shows and copies the cell whose reply starts with the tokens before `at`, and then `typed`.
   * @param {number} at
   * @param {string} typed
   */
  async function branch(at, typed) {
    const before = tokens.slice(0, at).map((token) => token.dataset.typed);
    cell.value = [reply.dataset.head, ...before, typed, reply.dataset.tail].join("");
    cell.hidden = false;
    cell.focus();
    cell.select();
    said.textContent = (await copyText(cell.value)) ? "Copied. Paste it into a new cell." : "Copy this into a new cell.";
  }

  /** @param {() => void} action Runs if the pointer now rests. */
  function onRest(action) {
    clearTimeout(timer);
    timer = setTimeout(action, REST_MILLISECONDS);
  }

  list.onmouseenter = () => clearTimeout(timer);
  reply.onmouseleave = () => onRest(() => (list.hidden ||= !reply.contains(document.activeElement)));
  reply.addEventListener("focusout", ({ relatedTarget }) => {
    list.hidden ||= !reply.contains(/** @type {Node | null} */ (relatedTarget)) && !reply.matches(":hover");
  });
  tokens.forEach((token, at) => {
    token.tabIndex = at ? -1 : 0;
    token.removeAttribute("title");
    token.dataset.lmSuppressShortcuts = "true"; // Notebook 7 would otherwise take the arrow keys for itself.
    token.onmousemove = () => (list.hidden ? choose(at) : onRest(() => at === current || choose(at)));
    token.onmouseleave = () => clearTimeout(timer);
    token.onfocus = () => choose(at);
    token.onkeydown = (event) => {
      const step = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
      if (!step) return;
      tokens[at + (reply.dir === "rtl" ? -step : step)]?.focus();
      event.preventDefault();
      event.stopPropagation();
    };
  });
}

for (const reply of document.querySelectorAll(".mlxn-tokens:not([data-ready])")) {
  reply.setAttribute("data-ready", "");
  enhance(/** @type {HTMLElement} */ (reply));
}
