// Errors and warnings beside their fields, and the other notices.

import { $, button, el, newId } from "./dom.js";

const BRIEF_MS = 6000;

let briefTopic = ""; // only the latest plain news is shown

/** A failure that the user can act on. */
export class Fault extends Error {
  /** @param {string} message @param {string | null} [param] a request field, or a control's id */
  constructor(message, param = null) {
    super(message);
    this.param = param;
  }
}

/** Tell a screen reader. @param {string} text */
export function announce(text) {
  const announcer = $("announcer");
  announcer.append(el("span", {}, `${text} `));
  if (announcer.children.length > 5) announcer.firstElementChild.remove();
}

/** @param {string} topic */
export function dismiss(topic) {
  const notice = $(`notice-${topic}`);
  if (notice?.contains(document.activeElement)) $("generate").focus();
  notice?.remove();
}

/**
 * Show a notice in the place of the last one on its topic. Plain news goes away by itself.
 * @param {string} topic @param {string} text
 * @param {{kind?: "news" | "warning" | "error", actions?: Record<string, () => unknown>}} [options]
 */
export function notify(topic, text, { kind = "news", actions = {} } = {}) {
  const hadFocus = $(`notice-${topic}`)?.contains(document.activeElement);
  dismiss(topic);
  const buttons = Object.entries(actions).map(([name, act]) => button(name, guarded(act)));
  const close = button("×", () => dismiss(topic), { class: "quiet", "aria-label": "Dismiss" });
  const notice = el("div", { id: `notice-${topic}`, class: `notice ${kind}` },
    el("p", {}, text), ...buttons, close);
  $("notices").append(notice);
  if (hadFocus) notice.querySelector("button").focus();
  announce(text);
  if (kind === "news" && !buttons.length) {
    if (briefTopic !== topic) dismiss(briefTopic);
    briefTopic = topic;
    setTimeout(() => notice.isConnected && dismiss(topic), BRIEF_MS);
  }
}

/** @param {string | null} param @returns {HTMLElement[]} the controls on show that it names */
function controlsOf(param) {
  return [...$("form").querySelectorAll("[data-param]")].filter((control) =>
    (control.id === param || control.dataset.param.split(" ").includes(param))
    && !control.closest("[hidden]"));
}

/** @param {HTMLElement} control @param {(ids: string[]) => string[]} change */
function redescribe(control, change) {
  const ids = control.getAttribute("aria-describedby")?.split(" ").filter(Boolean) ?? [];
  control.setAttribute("aria-describedby", change(ids).join(" "));
}

/**
 * @param {HTMLElement[]} controls all that a field has, since the server doesn't say which is meant
 * @param {string} text @param {"warning" | "error"} kind @returns {HTMLElement}
 */
function showBeside(controls, text, kind) {
  const [first] = controls;
  const field = first.closest(controls.length > 1 ? ".group" : ".field") ?? first.parentElement;
  const message = el("p", { id: `message-${newId()}`, class: `message ${kind}` }, text);
  // A column of a grid is too narrow for a sentence.
  if (field.parentElement.matches(".grid")) field.after(message);
  else field.append(message);
  for (const control of controls) {
    redescribe(control, (ids) => [message.id, ...ids]);
    control.classList.add(`has-${kind}`);
    if (kind === "error") control.setAttribute("aria-invalid", "true");
  }
  const fold = first.closest("details");
  if (fold) fold.open = true;
  return message;
}

/** Offer a way to a warning that is out of sight. @param {HTMLElement} message */
function pointTo(message) {
  const { top, bottom } = message.getBoundingClientRect();
  if (top >= 0 && bottom <= Math.min($("bar").getBoundingClientRect().top, innerHeight)) return;
  const Show = () => {
    dismiss("pointer");
    message.scrollIntoView({ block: "center" });
    document.querySelector(`[aria-describedby~="${message.id}"]`)?.focus({ preventScroll: true });
  };
  notify("pointer", "There is a warning in the form.", { kind: "warning", actions: { Show } });
}

/** Remove the messages beside a control, or beside all. @param {HTMLElement} [control] */
export function clearBeside(control) {
  for (const message of $("form").querySelectorAll(".message")) {
    const owners = [...document.querySelectorAll(`[aria-describedby~="${message.id}"]`)];
    if (control && !owners.includes(control)) continue;
    message.remove();
    for (const owner of owners) {
      redescribe(owner, (ids) => ids.filter((id) => id !== message.id));
      owner.classList.remove("has-error", "has-warning");
      owner.removeAttribute("aria-invalid");
    }
  }
  if (!$("form").querySelector(".message.warning")) dismiss("pointer");
}

/** @param {{message: string, param?: string | null}} error @param {boolean} [isFromForm] */
export function showError({ message, param }, isFromForm = true) {
  const controls = isFromForm ? controlsOf(param) : [];
  if (!controls.length) return notify("error", message, { kind: "error" });
  showBeside(controls, message, "error");
  announce(message);
  controls[0].focus({ preventScroll: true });
  controls[0].scrollIntoView({ block: "center" });
}

/** @param {{message: string, param: string | null}[]} warnings @param {boolean} [isFromForm] */
export function showWarnings(warnings, isFromForm = true) {
  const [beside, others] = [[], []];
  for (const { message, param } of warnings) {
    const controls = isFromForm ? controlsOf(param) : [];
    if (controls.length) {
      beside.push(showBeside(controls, message, "warning"));
      announce(message);
    } else {
      others.push(message);
    }
  }
  beside.forEach(pointTo);
  if (others.length) notify("warning", others.join("\n"), { kind: "warning" });
}

/**
 * Wrap a handler, so that its failure is shown.
 * @param {(...values: any[]) => unknown} act @returns {(...values: any[]) => Promise<void>}
 */
export function guarded(act) {
  return async (...values) => {
    try {
      await act(...values);
    } catch (error) {
      if (!(error instanceof Fault)) console.error(error);
      showError(error instanceof Fault ? error : { message: `The page failed: ${error}` });
    }
  };
}
