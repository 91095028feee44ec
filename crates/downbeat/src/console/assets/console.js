// Every page works without this. It adds the viewer's time zone, shortcuts, refreshing and the editor's live check.

import { startEditor } from "./editor.js";
import { onKey } from "./keys.js";
import { keepFresh } from "./live.js";
import { showTimes, switchZone } from "./times.js";

showTimes();
document.querySelector("#switch-zone").addEventListener("click", switchZone);
document.addEventListener("keydown", onKey);
keepFresh();

const editor = document.querySelector("#editor");
if (editor) startEditor(editor);
