// Highlights a %%chat cell as prose. Read as Python, every apostrophe would open a string.
import { StreamLanguage } from "@codemirror/language";
import { Compartment, EditorState, Prec } from "@codemirror/state";
import { EditorExtensionRegistry, IEditorExtensionRegistry } from "@jupyterlab/codemirror";

// The magic may stand under others, such as %%time.
const CHAT_MAGIC = /^\s*(%%.*\n\s*)*%%chat(\s|$)/;
const HEAD_LENGTH = 200;

/** Only the magics' lines, their continuation lines and Jinja's tags get a colour. */
const chatLanguage = StreamLanguage.define({
  name: "chat",
  startState: () => ({ inBody: false }),
  token(stream, state) {
    if (!state.inBody) {
      state.inBody = !/\\\s*$|^\s*$|^\s*%%(?!chat(\s|$))/.test(stream.string);
      stream.skipToEnd();
      return "meta";
    }
    if (stream.match(/^\{\{.*?(\}\}|$)|^\{%.*?(%\}|$)/)) return "variableName.special";
    stream.next();
    stream.eatWhile(/[^{]/);
    return null;
  },
});

// An editor uses the first of its languages, so this one hides the kernel's without removing it.
const asProse = Prec.highest(chatLanguage.extension);

/** @param {string} source @returns {import("@codemirror/state").Extension} */
function proseWhileChat(source) {
  const language = new Compartment();
  const followEdits = EditorState.transactionExtender.of((change) => {
    const isChat = CHAT_MAGIC.test(change.newDoc.sliceString(0, HEAD_LENGTH));
    if (isChat === (language.get(change.startState) === asProse)) return null;
    return { effects: language.reconfigure(isChat ? asProse : []) };
  });
  return [language.of(CHAT_MAGIC.test(source) ? asProse : []), followEdits];
}

/** @type {import("@jupyterlab/application").JupyterFrontEndPlugin<void>} */
export const prose = {
  id: "mlx-notebook:prose",
  description: "Highlights the body of a %%chat cell as prose.",
  autoStart: true,
  requires: [IEditorExtensionRegistry],
  activate(_app, /** @type {IEditorExtensionRegistry} */ extensions) {
    extensions.addExtension({
      name: "mlx-notebook:prose",
      factory({ model: { sharedModel } }) {
        if (!("cell_type" in sharedModel) || sharedModel.cell_type !== "code") return null;
        return EditorExtensionRegistry.createImmutableExtension(proseWhileChat(sharedModel.getSource()));
      },
    });
  },
};
