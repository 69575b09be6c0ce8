/** Resolves to whether the text is now on the clipboard. @param {string} text */
export async function copyText(text) {
  try {
    await navigator.clipboard.writeText(text);
    return true;
  } catch {
    // A page served over plain http has no navigator.clipboard, and a framed one may be refused it.
    const focused = /** @type {HTMLElement | null} */ (document.activeElement);
    const field = document.createElement("textarea");
    field.value = text;
    field.style.position = "fixed";
    document.body.append(field);
    field.select();
    const copied = document.execCommand("copy");
    field.remove();
    focused?.focus();
    return copied;
  }
}

/** The text of the code block that a button belongs to. @param {Element} button */
export function codeOf(button) {
  return button.closest(".mlxn-code")?.querySelector("pre")?.textContent ?? "";
}

/** Copies a code block, and says on its button how that went. @param {Element} button */
export async function copyCode(button) {
  button.textContent = (await copyText(codeOf(button))) ? "Copied" : "Not copied";
  setTimeout(() => (button.textContent = "Copy"), 1500);
}
