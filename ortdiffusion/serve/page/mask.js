// The dialog in which a mask is painted, with a mouse, a finger or the keyboard.

import { $, ask, el, newId, showBlob } from "./dom.js";
import { guarded } from "./messages.js";
import { encode } from "./pictures.js";

/** @typedef {import("./pictures.js").Picture} Picture */

const LONGEST_SIDE = 2048; // the server stretches a mask over its image
const PAINT = "#b400ff";
const MOST_PAINTS = 8; // a layer with more colours than this is a photo
const WHITE = 0x7fff; // in 5 bits a channel
const ARROWS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };

const canvas = $("mask-canvas");
const context = canvas.getContext("2d");
/** Each change as a function that paints it, so that undoing is painting all but the last. */
let changes = [];
/** @type {HTMLCanvasElement | null} the mask that the painting began with */
let base = null;
/** @type {number[][] | null} the points of the stroke under way */
let stroke = null;
let cursor = [0, 0];
/** @type {Picture | null} */
let painted = null;

/** @returns {number} the brush's width in the canvas's pixels */
function brushWidth() {
  return Math.max(($("brush").value / 100) * Math.max(canvas.width, canvas.height), 1);
}

/** @returns {boolean} */
function isErasing() {
  return $("mask-erase").getAttribute("aria-pressed") === "true";
}

/** @param {number[][]} points @param {number} width @param {boolean} erases */
function drawLine(points, width, erases) {
  context.globalCompositeOperation = erases ? "destination-out" : "source-over";
  Object.assign(context, { lineWidth: width, lineCap: "round", lineJoin: "round" });
  context.beginPath();
  context.arc(...points[0], width / 2, 0, 2 * Math.PI); // a line of no length draws nothing
  context.fill();
  context.beginPath();
  for (const point of points) context.lineTo(...point);
  context.stroke();
}

/** Paint the mask from its start. */
function repaint() {
  context.clearRect(0, 0, canvas.width, canvas.height);
  context.globalCompositeOperation = "source-over";
  context.fillStyle = context.strokeStyle = PAINT;
  if (base) context.drawImage(base, 0, 0);
  for (const change of changes) change();
}

/** @param {() => void} change */
function apply(change) {
  stroke = null;
  changes.push(change);
  change();
}

/** Begin a stroke at the cursor. */
function beginStroke() {
  const [points, width, erases] = [[cursor], brushWidth(), isErasing()];
  apply(() => drawLine(points, width, erases));
  stroke = points;
}

/** Move the cursor, and continue any stroke. @param {number[]} point */
function moveTo(point) {
  if (stroke) {
    drawLine([cursor, point], brushWidth(), isErasing());
    stroke.push(point);
  }
  cursor = point;
  Object.assign($("mask-cursor").style, {
    left: `${(100 * point[0]) / canvas.width}%`,
    top: `${(100 * point[1]) / canvas.height}%`,
    width: `${(100 * brushWidth()) / canvas.width}%`,
  });
}

/** @param {PointerEvent} event @returns {number[]} */
function pointOf({ clientX, clientY }) {
  const { left, top, width, height } = canvas.getBoundingClientRect();
  return [((clientX - left) / width) * canvas.width, ((clientY - top) / height) * canvas.height];
}

/** Take back the last change. */
function undo() {
  stroke = null;
  changes.pop();
  repaint();
}

/** @param {KeyboardEvent} event */
function onEaselKey(event) {
  const arrow = ARROWS[event.key];
  // Some layouts type brackets with AltGr, which counts as Ctrl and Alt.
  if ((event.ctrlKey || event.metaKey) && !event.altKey) return;
  if (!(arrow && event.shiftKey)) stroke = null;
  if (arrow) {
    if (event.shiftKey && !stroke) beginStroke();
    moveTo([canvas.width, canvas.height].map((side, axis) =>
      Math.min(Math.max(cursor[axis] + (arrow[axis] * brushWidth()) / 2, 0), side)));
  } else if (event.key === " ") {
    beginStroke();
    stroke = null;
  } else if (event.key === "[" || event.key === "]") {
    $("brush").stepUp(event.key === "[" ? -2 : 2);
    moveTo(cursor);
  } else if (event.key.toLowerCase() === "e") $("mask-erase").click();
  else if (event.key === "Enter") $("mask-done").click();
  else return;
  event.preventDefault();
}

/**
 * Tell what a mask marks, by a short form of the rules in imaging/masks.py.
 * @param {ImageData} pixels @returns {(at: number) => number} the paint's opacity for a pixel
 */
function markedBy({ data, width, height }) {
  const edge = Math.min(Math.max(Math.min(width, height) >> 6, 2), Math.min(width, height) >> 2);
  let brush = 1;
  for (let at = 3; at < data.length; at += 4) brush = Math.max(brush, data[at]);
  const paints = new Map();
  let [solid, rim, paintedRim, hasHole] = [0, 0, 0, false];
  for (let y = edge; y < height - edge; y++) {
    for (let x = edge; x < width - edge; x++) {
      const at = 4 * (y * width + x);
      const isPainted = data[at + 3] >= brush / 2;
      hasHole ||= !isPainted;
      if (Math.min(x, y, width - 1 - x, height - 1 - y) === edge) {
        rim++;
        paintedRim += isPainted;
      }
      if (data[at + 3] < brush * 0.94) continue;
      const paint = ((data[at] >> 3) << 10) | ((data[at + 1] >> 3) << 5) | (data[at + 2] >> 3);
      paints.set(paint, (paints.get(paint) ?? 0) + 1);
      solid++;
    }
  }
  if (!hasHole) return (at) => (data[at + 3] ? data[at + 1] : 0);
  const commonest = [...paints.values()].sort((a, b) => b - a).slice(0, MOST_PAINTS);
  const isPaint = commonest.reduce((sum, count) => sum + count, 0) >= 0.9 * solid;
  const isWhite = paints.get(WHITE) >= 0.9 * solid;
  const isStrokes = brush <= 128 || isWhite || (isPaint && paintedRim < rim / 2);
  return (at) => 255 * (isStrokes ? data[at + 3] / brush : 1 - data[at + 3] / brush);
}

/** @param {Blob} blob a mask @returns {Promise<HTMLCanvasElement>} as paint */
async function asPaint(blob) {
  const { width, height } = canvas;
  const layer = el("canvas", { width, height }).getContext("2d");
  layer.drawImage(await createImageBitmap(blob), 0, 0, width, height);
  const pixels = layer.getImageData(0, 0, width, height);
  const { data } = pixels;
  const marked = markedBy(pixels);
  for (let at = 0; at < data.length; at += 4) data[at + 3] = marked(at);
  layer.putImageData(pixels, 0, 0);
  Object.assign(layer, { globalCompositeOperation: "source-in", fillStyle: PAINT });
  layer.fillRect(0, 0, width, height);
  return layer.canvas;
}

/** @returns {Promise<Picture | null>} the paint in white on black, or null if there is none */
async function asMask() {
  const { width, height } = canvas;
  const pixels = context.getImageData(0, 0, width, height);
  const { data } = pixels;
  let isEmpty = true;
  for (let at = 0; at < data.length; at += 4) {
    isEmpty &&= data[at + 3] < 128; // erasing along a stroke leaves a faint rim
    data[at] = data[at + 1] = data[at + 2] = data[at + 3];
    data[at + 3] = 255;
  }
  if (isEmpty) return null;
  const layer = el("canvas", { width, height });
  layer.getContext("2d").putImageData(pixels, 0, 0);
  return { id: newId(), name: "Painted", blob: await encode(layer), width, height };
}

/**
 * @param {Picture} picture @param {Picture | null} mask
 * @returns {Promise<Picture | null>} the new mask, or the same one if nothing was changed
 */
export async function paintMask(picture, mask) {
  const scale = Math.min(LONGEST_SIDE / Math.max(picture.width, picture.height), 1);
  canvas.width = Math.max(Math.round(picture.width * scale), 1);
  canvas.height = Math.max(Math.round(picture.height * scale), 1);
  $("easel").style.setProperty("--shape", canvas.width / canvas.height);
  $("mask-erase").setAttribute("aria-pressed", "false");
  showBlob($("mask-picture"), picture.blob);
  [changes, stroke, base] = [[], null, mask?.blob ? await asPaint(mask.blob) : null];
  repaint();
  moveTo([canvas.width / 2, canvas.height / 2]);
  return (await ask($("mask-dialog"))) && changes.length ? painted : mask;
}

/** Connect the dialog's controls. */
export function setUpMask() {
  const [dialog, easel] = [$("mask-dialog"), $("easel")];
  easel.addEventListener("pointerdown", (event) => {
    if (!event.isPrimary || event.button) return;
    easel.setPointerCapture(event.pointerId);
    stroke = null;
    moveTo(pointOf(event));
    beginStroke();
  });
  easel.addEventListener("pointermove", (event) => {
    if (!event.buttons) stroke = null;
    if (event.isPrimary) moveTo(pointOf(event));
  });
  for (const type of ["pointerup", "pointercancel", "blur"]) {
    easel.addEventListener(type, () => (stroke = null));
  }
  easel.addEventListener("keydown", onEaselKey);
  dialog.addEventListener("keydown", (event) => {
    if ((event.ctrlKey || event.metaKey) && event.key === "z") undo();
  });
  $("brush").addEventListener("input", () => moveTo(cursor));
  $("mask-erase").addEventListener("click", () => {
    $("mask-erase").setAttribute("aria-pressed", String(!isErasing()));
  });
  $("mask-undo").addEventListener("click", undo);
  $("mask-clear").addEventListener("click", () => {
    apply(() => context.clearRect(0, 0, canvas.width, canvas.height));
  });
  $("mask-invert").addEventListener("click", () => apply(() => {
    context.globalCompositeOperation = "xor";
    context.fillRect(0, 0, canvas.width, canvas.height);
  }));
  const finish = guarded(async (event) => {
    event.preventDefault();
    painted = await asMask();
    dialog.close("ok");
  });
  $("mask-done").addEventListener("click", finish);
  dialog.addEventListener("cancel", finish); // Escape must not throw the painting away
}
