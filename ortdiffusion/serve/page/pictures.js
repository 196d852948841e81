// Reading the user's pictures, and bringing them within the server's formats and limits.

import { $, el, newId } from "./dom.js";
import { Fault, notify } from "./messages.js";
import { server } from "./server.js";

/**
 * A picture without a blob stands for one that the user has yet to supply.
 * @typedef {{id: string, name: string, blob?: Blob, width?: number, height?: number}} Picture
 */

const LARGEST_FILE = 200e6;
const WEBP_HAS_EXIF = 0x08;

/** @param {string} name @returns {Picture} */
export function missingPicture(name) {
  return { id: newId(), name };
}

/** @param {Blob} blob @returns {Promise<string>} */
export function toDataUrl(blob) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(new Fault("A picture can no longer be read. Choose it again."));
    reader.readAsDataURL(blob);
  });
}

/** @param {string} url a PNG in base64 @returns {Blob} */
export function fromDataUrl(url) {
  const text = atob(url.slice(url.indexOf(",") + 1));
  const bytes = new Uint8Array(text.length);
  for (let at = 0; at < text.length; at++) bytes[at] = text.charCodeAt(at);
  return new Blob([bytes], { type: "image/png" });
}

/** @param {HTMLCanvasElement} canvas @param {string} [type] @returns {Promise<Blob>} */
export function encode(canvas, type = "image/png") {
  return new Promise((resolve, reject) => canvas.toBlob((blob) => {
    if (blob) resolve(blob);
    else reject(new Fault("The picture is too large for this browser. Use a smaller one."));
  }, type, 0.95));
}

/** A file's name may lie. @param {string} head @returns {string} "" if the server can't read it */
function typeOf(head) {
  if (head.startsWith("\x89PNG")) return "image/png";
  if (head.startsWith("\xff\xd8\xff")) return "image/jpeg";
  return head.startsWith("RIFF") && head.startsWith("WEBP", 8) ? "image/webp" : "";
}

/**
 * Redraw a picture upright, in few enough bytes that a request has room for others.
 * @param {ImageBitmap} bitmap @param {string} type @param {number} pixels the most
 * @returns {Promise<{blob: Blob, width: number, height: number}>}
 */
async function redrawn(bitmap, type, pixels) {
  const scale = Math.min(Math.sqrt(pixels / (bitmap.width * bitmap.height)), 1);
  const [width, height] = [bitmap.width, bitmap.height]
    .map((side) => Math.max(Math.floor(side * scale), 1));
  const canvas = el("canvas", { width, height });
  const context = canvas.getContext("2d");
  context.imageSmoothingQuality = "high";
  context.drawImage(bitmap, 0, 0, width, height);
  const blob = await encode(canvas, type);
  const fits = blob.size <= server.limits.body_bytes / 3 || width * height === 1;
  return fits ? { blob, width, height } : redrawn(bitmap, type, (width * height) / 2);
}

/**
 * Read a file. Its bytes are kept where they can be, so that the command line draws the same.
 * @param {Blob} file @param {string} [name]
 * @returns {Promise<{picture: Picture, original: Blob | null}>} with the file as it is, for its
 *   record, if the server can take that
 */
export async function readPicture(file, name = file.name || "picture") {
  if (file.size > LARGEST_FILE) {
    throw new Fault(`“${name}” has over ${LARGEST_FILE / 1e6} MB. Choose a smaller picture.`);
  }
  let head, blob, bitmap;
  try {
    // A copy stays readable after the file has been moved or changed.
    const bytes = new Uint8Array(await file.arrayBuffer());
    head = String.fromCharCode(...bytes.subarray(0, 24));
    blob = new Blob([bytes], { type: typeOf(head) });
    bitmap = await createImageBitmap(blob);
  } catch {
    throw new Fault(blob?.type
      ? `“${name}” is damaged, or too large for this browser. Choose another picture.`
      : `“${name}” isn't a picture that this browser can read. Choose a PNG, JPEG or WebP file.`);
  }
  const { width, height } = bitmap;
  const { pixels, upload_pixels: mostPixels, body_bytes: mostBytes } = server.limits;
  const isTaken = blob.type && width * height <= mostPixels;
  // The server obeys a WebP's orientation and browsers may not, which would misplace a mask.
  const mayBeTurned = head.startsWith("WEBPVP8X", 8) && head.charCodeAt(20) & WEBP_HAS_EXIF;
  let content = { blob, width, height };
  // If the server shrank it, the command line would draw from other pixels.
  if (!isTaken || width * height > pixels || mayBeTurned || blob.size > mostBytes / 3) {
    const type = blob.type === "image/jpeg" ? blob.type : "image/png";
    content = await redrawn(bitmap, type, Math.min(pixels, mostPixels));
  }
  bitmap.close();
  if (content.width < width) {
    notify("shrunk", `“${name}” is too large for the server, so it was shrunk from ${width} × `
      + `${height} to ${content.width} × ${content.height}.`, { kind: "warning" });
  }
  const original = isTaken && blob.size < mostBytes * 0.74 ? blob : null; // base64 adds a third
  return { picture: { id: newId(), name, ...content }, original };
}

/** Open the file chooser. @param {(files: File[]) => unknown} take @param {boolean} [multiple] */
export function chooseFiles(take, multiple = false) {
  const input = $("file");
  input.multiple = multiple;
  input.value = "";
  input.onchange = () => input.files.length && take([...input.files]);
  input.click();
}
