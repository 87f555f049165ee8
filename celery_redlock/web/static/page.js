// Refreshes the page in place, and copies commands. The server makes all of the HTML.
"use strict";

const pause = Math.min(Math.max(document.body.dataset.interval, 0.5), 10) * 1000;
const find = (selector, root = document) => root.querySelector(selector);

function isSelecting() {
  const selection = getSelection();
  return !selection.isCollapsed && find("main").contains(selection.anchorNode);
}

function show(page) {
  if (isSelecting()) {
    find("#age").textContent = "Held still while text is selected";
    return;
  }
  // A link that goes between the press and the release of a button is never clicked.
  if (find("main :active")) return;
  const name = (control) => control.id || control.getAttribute("href");
  const focused = find("main :focus");
  for (const part of ["main", "#age"]) find(part).replaceWith(find(part, page));
  if (focused) {
    const controls = [...document.querySelectorAll("main a, main button")];
    controls.find((control) => name(control) === name(focused))?.focus({ preventScroll: true });
  }
}

async function refresh() {
  if (!document.hidden) {
    let page;
    try {
      // Not location.href: fetch refuses a URL with a user name in it.
      const url = location.origin + location.pathname + location.search;
      const reply = await fetch(url, { signal: AbortSignal.timeout(10000) });
      page = new DOMParser().parseFromString(await reply.text(), "text/html");
    } catch {
      // The banner below says so.
    }
    const isOurs = Boolean(page && find("#age", page));
    find("#offline").hidden = isOurs;
    if (isOurs) show(page);
    else find("#age").textContent = "Not refreshing";
  }
  setTimeout(refresh, pause);
}

document.addEventListener("click", async ({ target }) => {
  if (!target.matches("#commands button")) return;
  const code = find("code", target.parentElement);
  try {
    await navigator.clipboard.writeText(code.textContent);
    target.textContent = "Copied";
  } catch {
    getSelection().selectAllChildren(code); // plain HTTP has no clipboard, except on localhost
    target.textContent = "Selected";
  }
});

setTimeout(refresh, pause);
