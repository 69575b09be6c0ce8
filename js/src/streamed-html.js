import { element, parse } from "./dom.js";

const BLOCKS = /^(DIV|P|UL|OL|LI|BLOCKQUOTE|PRE|TABLE|TBODY|TR|TD)$/;

/** HTML that grows at its end. Nodes are patched in place, so selected text stays selected. */
export class StreamedHtml {
  #root;
  /** @type {ChildNode | null} The last node that will never change again. */
  #settled = null;
  #tail = "";
  #plain = element("span", { class: "mlxn-unrendered" });

  /** @param {HTMLElement} root */
  constructor(root) {
    this.#root = root;
  }

  /** The next delta holds everything from the start. */
  rewind() {
    this.#settled = null;
  }

  /** @param {import("./protocol.js").HtmlDelta} delta */
  apply({ settled = "", keep, tail, plain }) {
    if (tail !== undefined) {
      this.#plain.remove();
      this.#plain.replaceChildren();
      this.#tail = this.#tail.slice(0, keep) + tail;
      const finished = [...parse(settled).childNodes];
      const first = this.#settled ? this.#settled.nextSibling : this.#root.firstChild;
      const nodes = patch(this.#root, first, [...finished, ...parse(this.#tail).childNodes]);
      this.#settled = nodes[finished.length - 1] ?? this.#settled;
    }
    if (plain) {
      if (!this.#plain.parentNode) innermostEnd(this.#root).append(this.#plain);
      this.#plain.append(plain);
    }
  }
}

/**
 * Make the children of `parent`, from `old` on, like `wanted`. Returns the nodes that stand for them.
 * @param {Node} parent
 * @param {ChildNode | null} old
 * @param {ChildNode[]} wanted
 */
function patch(parent, old, wanted) {
  const nodes = wanted.map((node) => {
    const current = old;
    old = current?.nextSibling ?? null;
    if (!current) return parent.appendChild(node);
    if (current instanceof Text && node instanceof Text) {
      let same = 0;
      while (same < current.length && current.data[same] === node.data[same]) same++;
      if (current.data !== node.data) current.replaceData(same, current.length, node.data.slice(same));
    } else if (current.cloneNode().isEqualNode(node.cloneNode())) {
      patch(current, current.firstChild, [...node.childNodes]);
    } else {
      current.replaceWith(node);
      return node;
    }
    return current;
  });
  while (old) {
    const next = old.nextSibling;
    old.remove();
    old = next;
  }
  return nodes;
}

/**
 * @param {Element} root
 * @returns {Element}
 */
function innermostEnd(root) {
  const last = root.lastElementChild;
  return last && (BLOCKS.test(last.tagName) || root.tagName === "PRE") ? innermostEnd(last) : root;
}
