// Keeps a page up to date in place. A reload would lose the focus, the scroll position and what is being typed, and
// would end on the browser's error page while the server restarts.
"use strict";

function patch(shown, fresh) {
  if (shown.nodeName !== fresh.nodeName) return shown.replaceWith(fresh);
  if (shown.nodeType !== Node.ELEMENT_NODE) {
    if (shown.nodeValue !== fresh.nodeValue) shown.nodeValue = fresh.nodeValue;
    return;
  }
  if (shown.nodeName === "FORM" || shown.isEqualNode(fresh)) return;
  for (const name of shown.getAttributeNames()) if (!fresh.hasAttribute(name)) shown.removeAttribute(name);
  for (const { name, value } of fresh.attributes) shown.setAttribute(name, value);
  const [old, wanted] = [[...shown.childNodes], [...fresh.childNodes]];
  wanted.forEach((child, index) => (old[index] ? patch(old[index], child) : shown.append(child)));
  old.slice(wanted.length).forEach((child) => child.remove());
}

function show(page) {
  const main = document.querySelector("main");
  const link = main.contains(document.activeElement) && document.activeElement.getAttribute("href");
  patch(main, page.querySelector("main[data-refresh]"));
  document.title = page.title;
  if (link && document.activeElement.getAttribute("href") !== link) {
    // New rows have moved the link that had the focus.
    [...main.querySelectorAll("a")].find((each) => each.getAttribute("href") === link)?.focus({ preventScroll: true });
  }
}

async function refresh() {
  try {
    if (!document.hidden) {
      const address = location.origin + location.pathname + location.search;
      const reply = await fetch(address, { signal: AbortSignal.timeout(30000) });
      const page = new DOMParser().parseFromString(await reply.text(), "text/html");
      const isOurs = page.querySelector("main[data-refresh]") !== null; // and not a proxy's error page
      if (isOurs) show(page);
      document.getElementById("offline").hidden = isOurs;
    }
  } catch {
    document.getElementById("offline").hidden = false;
  }
  plan();
}

function plan() {
  const seconds = Number(document.querySelector("main").dataset.refresh);
  if (seconds) setTimeout(refresh, seconds * 1000);
}

plan();
