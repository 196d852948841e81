// LoRAs and embeddings. The prompt is their only home, and these controls edit it.

import { $, button, el, rebuild, setTabStop } from "./dom.js";
import { changed, draft } from "./draft.js";
import { applies, control, valueOf } from "./fields.js";
import { model, takes } from "./server.js";

const TAG = /\s?<(?:lora|lyco):([^<>:]*)(?::([^<>]*))?>/gi;

let lastPrompt = "prompt";

/** @returns {RegExpExecArray[]} each tag in the prompt, with its name and its arguments */
export function loraTags() {
  return [...valueOf("prompt").matchAll(TAG)];
}

/** @param {number} at which tag @param {(tag: RegExpExecArray) => string} rewrite */
function replaceTag(at, rewrite) {
  const [prompt, tag] = [valueOf("prompt"), loraTags()[at]];
  draft.values.prompt = prompt.slice(0, tag.index) + rewrite(tag)
    + prompt.slice(tag.index + tag[0].length);
}

/** @param {string} name of a prompt's field @param {string} word */
function append(name, word) {
  draft.values[name] = `${valueOf(name).trimEnd()} ${word}`.trimStart();
}

/** @param {string} name @returns {number} the place of its tag, or -1 */
function placeOf(name) {
  return loraTags().findIndex((tag) => tag[1].trim().toLowerCase() === name.toLowerCase());
}

/** @param {string} name */
function toggle(name) {
  if (placeOf(name) < 0) append("prompt", `<lora:${name}:1>`);
  else replaceTag(placeOf(name), () => "");
  changed(true);
}

/** @param {RegExpExecArray} tag @param {number} at @returns {HTMLElement} */
function row([, name, scale = ""], at) {
  const input = control("number", {
    id: `lora-${at}`, value: scale, placeholder: 1,
    input: () => {
      const text = input.value.replace(/[<>]/g, "").replace(",", ".").trim();
      replaceTag(at, ([old]) => `${old.split("<")[0]}<lora:${name}${text && `:${text}`}>`);
      changed(true);
    },
  });
  const remove = button("Remove", () => {
    replaceTag(at, () => "");
    changed(true);
  }, { "aria-label": `Remove ${name}` });
  return el("div", { class: "lora" }, el("label", { for: input.id }, `Scale of ${name}`), input,
    remove);
}

/** @param {HTMLElement} toolbar @param {string[]} names @param {(name: string) => void} choose */
function renderNames(toolbar, names, choose) {
  rebuild(toolbar, names.map((name) => button(name, () => choose(name))));
  setTabStop(toolbar);
  toolbar.hidden = !names.length;
}

/** @param {boolean} isTyped */
export function renderLoras(isTyped) {
  const { loras, embeddings } = model();
  if (!isTyped) {
    $("lora-hint").hidden = !takes("lora");
    $("lora-hint").textContent = loras.length
      ? "Choose a LoRA to add its tag to the prompt."
      : "The server has no LoRAs. Put their files in its models/loras folder.";
    $("embedding-hint").hidden = !embeddings.length;
    renderNames($("lora-names"), takes("lora") ? loras : [], toggle);
    renderNames($("embeddings"), embeddings, (name) => {
      append(applies(lastPrompt) ? lastPrompt : "prompt", name);
      changed(true);
    });
  }
  for (const chip of $("lora-names").children) {
    chip.setAttribute("aria-pressed", String(placeOf(chip.textContent) >= 0));
  }
  const isEditing = isTyped && document.activeElement.matches(".lora input");
  if (!isEditing) rebuild($("loras"), loraTags().map(row));
}

/** Note which prompt an embedding should go to. */
export function setUpLoras() {
  for (const name of ["prompt", "negative"]) {
    $(name).addEventListener("focus", () => (lastPrompt = name));
  }
}
