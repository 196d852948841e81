// Small helpers for the document. Text only ever goes in as text nodes.

/** @param {string} id @returns {any} */
export function $(id) {
  return document.getElementById(id);
}

/**
 * Make an element. A function among the attributes listens for the event of that name.
 * @param {string} tag @param {Record<string, any>} [attributes] @param {...any} children
 * @returns {any}
 */
export function el(tag, attributes = {}, ...children) {
  const element = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") element.addEventListener(name, value);
    else if (value === true) element.setAttribute(name, "");
    else if (value !== false && value != null) element.setAttribute(name, value);
  }
  element.append(...children.filter(Boolean));
  return element;
}

/**
 * @param {string} text @param {(event: Event) => unknown} click
 * @param {Record<string, any>} [attributes] @returns {HTMLButtonElement}
 */
export function button(text, click, attributes = {}) {
  return el("button", { type: "button", click, ...attributes }, text);
}

/**
 * Give a select its choices, as [value, text], and show `value` or else the first.
 * @param {HTMLSelectElement} select @param {string[][]} choices @param {string} value
 */
export function setChoices(select, choices, value) {
  select.replaceChildren(...choices.map(([each, text]) => new Option(text ?? each, each)));
  select.selectedIndex = Math.max(choices.findIndex(([each]) => each === value), 0);
}

/**
 * Replace an element's children, and keep the focus on the control with the same id, or nearby.
 * @param {HTMLElement} parent @param {any[]} children
 */
export function rebuild(parent, children) {
  const focused = parent.contains(document.activeElement) ? document.activeElement : null;
  parent.replaceChildren(...children.filter(Boolean));
  if (!focused) return;
  const nearby = parent.querySelector("button") ?? parent.closest("details")?.firstElementChild;
  ($(focused.id) ?? nearby)?.focus();
}

/**
 * Make one button of a toolbar its only stop for Tab.
 * @param {HTMLElement} toolbar @param {Element | null} [stop]
 */
export function setTabStop(toolbar, stop = toolbar.firstElementChild) {
  for (const each of toolbar.children) each.tabIndex = each === stop ? 0 : -1;
}

/** @param {HTMLElement} toolbar @param {KeyboardEvent} event */
function moveInToolbar(toolbar, event) {
  const all = [...toolbar.children];
  const at = all.indexOf(document.activeElement);
  const places = {
    ArrowLeft: at - 1, ArrowUp: at - 1, ArrowRight: at + 1, ArrowDown: at + 1,
    Home: 0, End: all.length - 1,
  };
  const next = all[places[event.key]];
  if (!next || event.altKey || event.metaKey) return;
  event.preventDefault();
  setTabStop(toolbar, next);
  next.focus();
}

/** Give toolbars their arrow keys, and dialogs their closing buttons. */
export function setUpWidgets() {
  for (const toolbar of document.querySelectorAll("[role=toolbar]")) {
    toolbar.addEventListener("keydown", (event) => moveInToolbar(toolbar, event));
  }
  for (const closer of document.querySelectorAll("[data-close]")) {
    closer.addEventListener("click", () => closer.closest("dialog").close());
  }
}

/** @param {HTMLDialogElement} dialog @returns {Promise<boolean>} whether it was confirmed */
export function ask(dialog) {
  dialog.returnValue = "";
  dialog.showModal();
  return new Promise((resolve) => {
    dialog.addEventListener("close", () => resolve(dialog.returnValue === "ok"), { once: true });
  });
}

/**
 * Show a blob in an image, and free the one that it showed before.
 * @param {HTMLImageElement} image @param {Blob | null} blob @returns {HTMLImageElement}
 */
export function showBlob(image, blob) {
  if (image.blob === blob) return image;
  const before = image.src;
  image.blob = blob;
  if (blob) image.src = URL.createObjectURL(blob);
  else image.removeAttribute("src");
  if (before) freeLater(before);
  return image;
}

/** A load or a download that has begun may still need the address. @param {string} url */
function freeLater(url) {
  setTimeout(() => URL.revokeObjectURL(url), 60_000);
}

/** An image that is never changed, and is simply thrown away. @param {Blob} blob */
export function thumbnail(blob) {
  const src = URL.createObjectURL(blob);
  const free = () => URL.revokeObjectURL(src);
  return el("img", { src, alt: "", draggable: "false", load: free, error: free });
}

/** @param {Blob} blob @param {string} name */
export function download(blob, name) {
  const href = URL.createObjectURL(blob);
  el("a", { href, download: name }).click();
  freeLater(href);
}

let lastTime = 0;

/** `crypto.randomUUID` is missing over plain HTTP. @returns {string} ids that sort by time */
export function newId() {
  lastTime = Math.max(Date.now(), lastTime + 1);
  return `${lastTime}-${Math.random().toString(36).slice(2, 10)}`;
}
