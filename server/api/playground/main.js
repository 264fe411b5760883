import { restoreChat } from "./chat.js";
import { $ } from "./dom.js";
import { watchServer } from "./plots.js";

async function copy(code) {
  if (navigator.clipboard) return navigator.clipboard.writeText(code.textContent);
  getSelection().selectAllChildren(code); // a page served over plain HTTP has no clipboard API
  if (!document.execCommand("copy")) throw new Error("the browser refused");
}

addEventListener("click", async ({ target }) => {
  if (!target.matches("button.copy")) return;
  target.textContent = await copy($("pre", target.closest(".code"))).then(() => "Copied", () => "Not copied");
  setTimeout(() => (target.textContent = "Copy"), 2000);
});

restoreChat();
watchServer();
