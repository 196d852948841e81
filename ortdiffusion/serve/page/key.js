// The server's key: asked for once, and remembered.

import { $, ask } from "./dom.js";
import { notify } from "./messages.js";
import { recall, remember } from "./store.js";

/** @type {string | null} */
let key = recall("key");
/** @type {Promise<boolean> | null} */
let asking = null;

/** @param {string | null} value */
function setKey(value) {
  key = value;
  remember("key", value);
  $("forget-key").hidden = !value;
}

/** @returns {Record<string, string>} */
export function keyHeaders() {
  if (!key) return {};
  // A header holds bytes, and fetch throws on any character above 255.
  return { Authorization: `Bearer ${String.fromCharCode(...new TextEncoder().encode(key))}` };
}

/** Ask after the server has refused a request. @returns {Promise<boolean>} whether one was given */
export function askForKey() {
  return (asking ??= showDialog().finally(() => (asking = null)));
}

/** @returns {Promise<boolean>} */
async function showDialog() {
  $("key-wrong").textContent = key ? "The server refused that key. Check it, and try again." : "";
  $("key").setAttribute("aria-invalid", String(Boolean(key)));
  setKey(null);
  const isGiven = await ask($("key-dialog"));
  if (isGiven) setKey($("key").value.trim());
  $("key").value = "";
  return isGiven;
}

/** Offer to forget the key, while there is one. */
export function setUpKey() {
  $("forget-key").hidden = !key;
  $("forget-key").addEventListener("click", () => {
    setKey(null);
    $("prompt").focus();
    notify("key", "This browser has forgotten the key.");
  });
}
