// The ControlNets and IP-Adapters of the form, each with its image.

import { $, button, el, rebuild, setChoices } from "./dom.js";
import { changed, draft, undoably } from "./draft.js";
import { control, labelled } from "./fields.js";
import { Fault } from "./messages.js";
import { OPTIONS } from "./options.js";
import { addOns, model, takes } from "./server.js";
import { slot } from "./slots.js";

/**
 * @typedef {import("./draft.js").Unit} Unit
 * @typedef {"controlnet" | "ip_adapter"} Name
 */

const MOST_UNITS = 8;
const KINDS = {
  controlnet: {
    list: "controlnets", kind: "controlnet", pictures: "control_image", add: "Add a ControlNet",
    hint: "A ControlNet makes the image follow edges, depth or a pose.",
  },
  ip_adapter: {
    list: "adapters", kind: "ip-adapter", pictures: "ip_image", add: "Add an IP-Adapter",
    hint: "An IP-Adapter lets an image act as a prompt.",
  },
};
const CHOICE_NAMES = { prep: { none: "Use as it is", canny: "Find its edges" }, mode: {} };

/** @param {Name} name @returns {boolean} whether one could be added */
export function hasAddOns(name) {
  return takes(name) && addOns(KINDS[name].kind).length > 0;
}

/** @param {Name} name @returns {boolean} */
export function offersUnits(name) {
  return hasAddOns(name) || (takes(name) && draft[KINDS[name].list].length > 0);
}

/**
 * Give an image to a unit that awaits one, or else to a new unit.
 * @param {Name} name @param {import("./pictures.js").Picture | null} picture
 */
export function addUnit(name, picture) {
  const units = draft[KINDS[name].list];
  const waiting = picture && units.find((unit) => !unit.picture?.blob);
  if (waiting) waiting.picture = picture;
  else if (units.length >= MOST_UNITS) throw new Fault(`Use at most ${MOST_UNITS}.`, name);
  else units.push({ id: addOns(KINDS[name].kind)[0].id, scale: "", picture });
}

/** @param {Name} name @param {Unit} unit @param {number} at @returns {HTMLElement} */
function unitCard(name, unit, at) {
  const { list, kind, pictures } = KINDS[name];
  const addOn = addOns(kind).find(({ id }) => id === unit.id);
  const bound = (type, part, param, placeholder) => control(type, {
    id: `${name}-${at}-${part}`, "data-param": param, placeholder,
    input: ({ target }) => {
      unit[part] = target.value;
      if (part === "id") unit.mode = "";
      changed(part !== "id");
    },
  });
  const number = (label, part, param, usual) => {
    const input = bound("number", part, param, usual);
    input.value = unit[part] ?? "";
    return labelled(label, input);
  };
  // A choice that this model lacks stays on show, so that the server's error can be understood.
  const choice = (part, param, offered) => {
    const value = unit[part] || offered[0];
    const choices = offered.map((each) => [each, CHOICE_NAMES[part]?.[each]]);
    if (!offered.includes(value)) choices.push([value, `${value} (not available)`]);
    if (part !== "id" && choices.length < 2) return null;
    const select = bound("choice", part, param);
    setChoices(select, choices, value);
    return labelled(OPTIONS[param].label, select);
  };
  const title = `${OPTIONS[name].label} ${at + 1}`;
  const parts = [
    choice("id", name, addOns(kind).map(({ id }) => id)),
    number("Scale", "scale", `${name}_scale`, addOn?.scale),
  ];
  if (name === "controlnet") {
    parts.push(
      number(OPTIONS.control_start.label, "start", "control_start", 0),
      number(OPTIONS.control_end.label, "end", "control_end", 1),
      choice("prep", "control_prep", [...new Set(["none", ...model().preparations])]),
      choice("mode", "control_mode", ["none", ...(addOn?.modes ?? [])]),
    );
  }
  const remove = () => undoably(`${title} removed.`, () => draft[list].splice(at, 1));
  return el("div", { class: "unit stack", role: "group", "aria-label": title },
    el("div", { class: "grid" }, ...parts),
    slot({
      id: `${pictures}-${at}`, param: pictures, picture: unit.picture,
      set: (picture) => (unit.picture = picture),
    }),
    el("div", { class: "buttons" }, button(`Remove ${title}`, remove)));
}

/** Show the units of both kinds. */
export function renderUnits() {
  for (const [name, { list, add, hint }] of Object.entries(KINDS)) {
    const addOne = () => {
      addUnit(name, null);
      changed();
      $(`${name}-${draft[list].length - 1}-id`).focus();
    };
    $(list).hidden = !offersUnits(name);
    rebuild($(list), [
      el("p", { class: "hint" }, hint),
      ...draft[list].map((unit, at) => unitCard(name, unit, at)),
      hasAddOns(name) && draft[list].length < MOST_UNITS
        && el("div", { class: "buttons" }, button(add, addOne)),
    ]);
  }
}
