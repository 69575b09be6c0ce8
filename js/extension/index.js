// The JupyterLab extension is a list of plugins, one to a file. Import only JupyterLab's own packages and
// CodeMirror's: the page provides those at run time, so the build holds nothing but this project's code.
import { codeButtons } from "./code-buttons.js";
import { conversation } from "./conversation.js";
import { prose } from "./prose.js";
import { staleCells } from "./stale-cells.js";
import { sweepTables } from "./sweep-tables.js";

export default [codeButtons, conversation, prose, staleCells, sweepTables];
