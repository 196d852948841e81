// What the server can do.

import { fetchJson } from "./api.js";
import { changed, draft } from "./draft.js";
import { dismiss, notify } from "./messages.js";

/**
 * @typedef {{id: string, kind: string, scale: number, modes: string[]}} AddOn
 * @typedef {{
 *   id: string, family: string, description: string, subjects: string[],
 *   defaults: Record<string, any>, fields: string[], samplers: string[], schedules: string[],
 *   side_multiple: number, neutral_guidance: number, most_references: number, loras: string[],
 *   embeddings: string[], add_ons: AddOn[], preparations: string[], is_inpainting?: boolean,
 * }} Model
 */

/** Stands in until the server answers, so that the form can show what was typed. @type {Model} */
const UNKNOWN = {
  id: "", family: "", description: "", subjects: [], defaults: {}, samplers: [], schedules: [],
  fields: ["prompt", "negative", "width", "height", "steps", "guidance", "seed", "count"],
  side_multiple: 8, neutral_guidance: 1, most_references: 0, loras: [], embeddings: [],
  add_ons: [], preparations: [],
};

/** @type {{limits: Record<string, number>, models: Model[]}} */
export const server = { limits: {}, models: [] };

/** @param {string | null} id @returns {Model | undefined} */
export function findModel(id) {
  return server.models.find((each) => each.id === id);
}

/** @returns {Model} the one that is chosen */
export function model() {
  return findModel(draft.model) ?? server.models[0] ?? UNKNOWN;
}

/** @param {string} field @returns {boolean} whether the chosen model can honour it */
export function takes(field) {
  return model().fields.includes(field);
}

/** @param {string} kind @param {Model} [owner] @returns {AddOn[]} */
export function addOns(kind, owner = model()) {
  return owner.add_ons.filter((each) => each.kind === kind);
}

/** Ask the server what it can do now. @param {boolean} mayAsk for the key */
export async function refresh(mayAsk) {
  const { limits, models } = await fetchJson("v1/capabilities", { mayAsk });
  dismiss("server");
  if (JSON.stringify({ limits, models }) === JSON.stringify(server)) return;
  Object.assign(server, { limits, models });
  if (draft.model && !findModel(draft.model)) {
    notify("model", `The server no longer has ${draft.model}, so ${model().id} is chosen.`,
      { kind: "warning" });
  }
  draft.model = model().id;
  changed();
}

/** Make sure that the server has answered once. */
export async function connect() {
  if (!server.models.length) await refresh(true);
}
