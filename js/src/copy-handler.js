// Built into each Copy button's `onclick`, so that it works with no kernel and no extension.
import { copyCode } from "./clipboard.js";

copyCode(/** @type {Element} */ (window.event?.currentTarget));
