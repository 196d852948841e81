// Keeps the form's controls and the draft in step, and offers only what the model can do.

import { $, button, rebuild, setChoices, setTabStop } from "./dom.js";
import { changed, draft, onChange, undoably } from "./draft.js";
import { FIELDS, applies, buildField, isSet, usualOf, valueOf } from "./fields.js";
import { loraTags, renderLoras, setUpLoras } from "./loras.js";
import { clearBeside, dismiss, showWarnings } from "./messages.js";
import { draftOf, lostChoices } from "./request.js";
import { model, server, takes } from "./server.js";
import { renderSlots } from "./slots.js";
import { offersUnits, renderUnits } from "./units.js";

/** @param {HTMLElement} parent @returns {string[]} the plain fields in it */
function fieldsIn(parent) {
  return Object.keys(FIELDS).filter((name) => parent.contains($(name)));
}

/** @returns {[HTMLDetailsElement, boolean, number][]} each fold, if it shows, and what it holds */
function folds() {
  const units = (takes("controlnet") ? draft.controlnets.length : 0)
    + (takes("ip_adapter") ? draft.adapters.length : 0);
  const others = {
    start: [takes("image"), draft.image ? 1 + Boolean(draft.mask) : 0],
    references: [takes("reference"), draft.references.length],
    control: [offersUnits("controlnet") || offersUnits("ip_adapter"), units],
    loras: [takes("lora") || model().embeddings.length > 0, loraTags().length],
    hires: [false, 0],
    sampling: [false, 0],
  };
  return Object.entries(others).map(([name, [isOffered, count]]) => {
    const fold = $(`fold-${name}`);
    const names = fieldsIn(fold);
    return [fold, isOffered || names.some(applies), count + names.filter(isSet).length];
  });
}

/** Open the folds that hold anything other than the defaults. */
export function openFolds() {
  for (const [fold, , count] of folds()) fold.open ||= count > 0;
}

/** Put a subject in the place of the prompt's last one, or else start anew. @param {string} name */
function chooseSubject(name) {
  const prompt = valueOf("prompt");
  const phrase = `${/^[aeiou]/.test(name) ? "an" : "a"} ${name}`;
  const last = model().subjects.map((each) => ` ${each}`).map((each) => [`an${each}`, `a${each}`])
    .flat().find((each) => `${prompt} `.replaceAll(",", " ").includes(` ${each} `));
  const next = last ? prompt.replace(` ${last}`, () => ` ${phrase}`) : `Draw ${phrase}`;
  const write = () => (draft.values.prompt = next);
  if (prompt.trim() && !last) undoably("The subject replaced your prompt.", write);
  else {
    write();
    changed();
  }
}

/** Show the models, and the chosen one's subjects. */
function renderModel() {
  const { id, description, subjects, is_inpainting: isInpainting } = model();
  const ids = server.models.map((each) => [each.id]);
  setChoices($("model"), ids.length ? ids : [["", draft.model || "Not connected"]], id);
  $("model").disabled = !ids.length;
  $("model-hint").textContent = description
    || (isInpainting ? "This model is made for inpainting, so give it an image and a mask." : "");
  $("demo").hidden = !subjects.length;
  if ($("subjects").textContent === subjects.join("")) return;
  rebuild($("subjects"), subjects.map((name) => button(name, () => chooseSubject(name))));
  setTabStop($("subjects"));
}

/** @param {boolean} isTyped */
function render(isTyped) {
  for (const [name, { type, choices }] of Object.entries(FIELDS)) {
    const input = $(name);
    input.closest(".field").hidden = !applies(name);
    if (!choices && type !== "check") input.placeholder = usualOf(name);
    if (type === "check") input.checked = valueOf(name);
    else if (choices && !isTyped) setChoices(input, choices(), valueOf(name));
    else if (input.value !== valueOf(name)) input.value = valueOf(name);
  }
  $("outpaint").hidden = !applies("left");
  $("random-seed").hidden = !valueOf("seed");
  if (!isTyped) {
    renderModel();
    renderSlots();
    renderUnits();
  }
  renderLoras(isTyped);
  for (const [fold, isShown, count] of folds()) {
    fold.hidden = !isShown;
    fold.querySelector(".badge").textContent = count ? `${count} set` : "";
  }
}

/**
 * Fill the form with an image's settings, and offer to undo that.
 * @param {string} modelId @param {Record<string, any>} settings
 * @param {import("./request.js").Inputs} inputs
 * @param {{message: string, param: string | null}[]} warnings
 */
export function restore(modelId, settings, inputs, warnings) {
  dismiss("warning");
  undoably("The image's settings are restored.",
    () => Object.assign(draft, draftOf(modelId, settings, inputs)));
  openFolds();
  showWarnings([...warnings, ...lostChoices()]);
}

/** Put each plain field where the page names it, or else with its group, or else in Sampling. */
function placeFields() {
  const named = [...document.querySelectorAll("[data-inputs]")].flatMap((place) => {
    const names = place.dataset.inputs.split(" ");
    place.append(...names.map(buildField));
    return names;
  });
  const isCheck = (name) => FIELDS[name].type === "check";
  const others = Object.keys(FIELDS).filter((name) => !named.includes(name));
  for (const name of others.sort((first, second) => isCheck(first) - isCheck(second))) {
    const place = document.querySelector(`[data-group="${FIELDS[name].group}"]`);
    (place ?? $("other-fields")).append(buildField(name));
  }
}

/** Build the plain fields, and follow what is typed. */
export function setUpForm() {
  placeFields();
  $("seed").after(button("×", () => {
    draft.values.seed = "";
    clearBeside($("seed"));
    changed(true);
    $("seed").focus();
  }, { id: "random-seed", class: "quiet", "aria-label": "Use a random seed", title: "Random" }));
  $("form").addEventListener("input", ({ target }) => {
    clearBeside(target);
    if (target.id === "model") {
      draft.model = target.value;
      changed();
    } else if (Object.hasOwn(FIELDS, target.id)) {
      draft.values[target.id] = target.type === "checkbox" ? target.checked : target.value;
      changed(true);
    }
  });
  setUpLoras();
  onChange(render);
  render(false);
  openFolds();
  $("form").inert = false;
}
