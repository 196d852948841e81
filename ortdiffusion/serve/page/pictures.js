// Reading the user's images, and bringing them within the server's formats and limits.

import { $, el, newId } from "./dom.js";
import { Fault, notify } from "./messages.js";
import { server } from "./server.js";

/**
 * An image without a blob stands for one that the user has yet to supply. One that was redrawn
 * has `lost`, which names what that cost beyond its size, or is empty.
 * @typedef {{id: string, name: string, blob?: Blob, width?: number, height?: number,
 *   lost?: string}} Picture
 */

const LARGEST_FILE = 200e6;
const HEIC = /^.{4}ftyp(.{4}){0,4}he[iv][cxms]/s;
const ORIENTATION_TAG = 0x112;
/** By EXIF's orientation, the matrix that turns a square of side 1 upright. */
const UPRIGHT = {
  2: [-1, 0, 0, 1, 1, 0], 3: [-1, 0, 0, -1, 1, 1], 4: [1, 0, 0, -1, 0, 1], 5: [0, 1, 1, 0, 0, 0],
  6: [0, 1, -1, 0, 1, 0], 7: [0, -1, -1, 0, 1, 1], 8: [0, -1, 1, 0, 0, 1],
};

/** @param {string} name @returns {Picture} */
export function missingPicture(name) {
  return { id: newId(), name };
}

/** @param {Blob} blob @returns {Promise<string>} */
export function toDataUrl(blob) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(new Fault("An image can no longer be read. Choose it again."));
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
    else reject(new Fault("The image is too large for this browser. Use a smaller one."));
  }, type, 0.95));
}

/** A file's name may lie. @param {string} head @returns {string} "" if the server can't read it */
function typeOf(head) {
  if (head.startsWith("\x89PNG")) return "image/png";
  if (head.startsWith("\xff\xd8\xff")) return "image/jpeg";
  return head.startsWith("RIFF") && head.startsWith("WEBP", 8) ? "image/webp" : "";
}

/** @param {Uint8Array} bytes @returns {string} with one character for each, ASCII as it is */
function asText(bytes) {
  return new TextDecoder("latin1").decode(bytes);
}

/**
 * Take the orientation out of a WebP's bytes. Most browsers ignore it, and this way all do.
 * @param {Uint8Array} bytes @returns {number} 1 if it is upright
 */
function takeOrientation(bytes) {
  const view = new DataView(bytes.buffer);
  try {
    let at = 12;
    while (asText(bytes.subarray(at, at + 4)) !== "EXIF") {
      at += 8 + 2 * Math.ceil(view.getUint32(at + 4, true) / 2);
    }
    const start = at + (asText(bytes.subarray(at + 8, at + 12)) === "Exif" ? 14 : 8);
    const isLittle = asText(bytes.subarray(start, start + 2)) === "II";
    const tags = start + view.getUint32(start + 4, isLittle);
    for (let count = view.getUint16(tags, isLittle), tag = tags + 2; count--; tag += 12) {
      if (view.getUint16(tag, isLittle) !== ORIENTATION_TAG) continue;
      const orientation = view.getUint16(tag + 8, isLittle);
      view.setUint16(tag + 8, 1, isLittle);
      return orientation in UPRIGHT ? orientation : 1;
    }
  } catch {
    // The file ended: it has no EXIF data, or only damaged ones.
  }
  return 1;
}

/** @param {Uint8Array} bytes @returns {boolean} */
function isAnimated(bytes) {
  const head = asText(bytes.subarray(0, 32));
  if (head.startsWith("WEBPVP8X", 8)) return Boolean(bytes[20] & 0x02);
  if (head.startsWith("PNG", 1)) return asText(bytes).includes("\0\0\0\x08acTL");
  // Each frame of a GIF has a block for its timing.
  if (head.startsWith("GIF")) return asText(bytes).split("!\xf9\x04", 3).length > 2;
  return head.startsWith("ftypavis", 4);
}

/** @param {ImageBitmap} bitmap @param {number} orientation @returns {number[]} once upright */
function sidesOf({ width, height }, orientation) {
  return orientation > 4 ? [height, width] : [width, height];
}

/**
 * Redraw an image upright, in few enough bytes that a request has room for others.
 * @param {ImageBitmap} bitmap @param {number} orientation @param {string} type
 * @param {number} pixels the most
 * @returns {Promise<{blob: Blob, width: number, height: number}>}
 */
async function redrawn(bitmap, orientation, type, pixels) {
  const scale = Math.min(Math.sqrt(pixels / (bitmap.width * bitmap.height)), 1);
  const [width, height] = sidesOf(bitmap, orientation)
    .map((side) => Math.max(Math.floor(side * scale), 1));
  const canvas = el("canvas", { width, height });
  const context = canvas.getContext("2d");
  context.imageSmoothingQuality = "high";
  if (orientation in UPRIGHT) {
    context.scale(width, height);
    context.transform(...UPRIGHT[orientation]);
    context.drawImage(bitmap, 0, 0, 1, 1);
  } else context.drawImage(bitmap, 0, 0, width, height);
  const blob = await encode(canvas, type);
  const fits = blob.size <= server.limits.body_bytes / 3 || width * height === 1;
  return fits ? { blob, width, height } : redrawn(bitmap, orientation, type, (width * height) / 2);
}

/** @param {string} name @param {string} head @returns {Fault} for a file that won't decode */
function unreadable(name, head) {
  if (HEIC.test(head)) {
    return new Fault(`“${name}” is a HEIC file, which this browser can't read. Convert it to JPEG.`);
  }
  return new Fault(typeOf(head)
    ? `“${name}” is damaged, or too large for this browser. Choose another image.`
    : `“${name}” isn't an image that this browser can read. Choose a PNG, JPEG or WebP file.`);
}

/**
 * Read a file. Its bytes are kept where they can be, so that the command line gives the same.
 * @param {Blob} file @param {string} [name]
 * @param {boolean} [isMap] whether its values are data, to which no colour profile applies
 * @returns {Promise<{picture: Picture, original: Blob | null}>} with the file as it is, for its
 *   record, if the server can take that
 */
export async function readPicture(file, name = file.name || "image", isMap = false) {
  if (file.size > LARGEST_FILE) {
    throw new Fault(`“${name}” has over ${LARGEST_FILE / 1e6} MB. Choose a smaller image.`);
  }
  let [head, orientation] = ["", 1];
  let bytes, blob, bitmap;
  try {
    // A copy stays readable after the file has been moved or changed.
    bytes = new Uint8Array(await file.arrayBuffer());
    head = String.fromCharCode(...bytes.subarray(0, 32));
    blob = new Blob([bytes], { type: typeOf(head) });
    if (blob.type === "image/webp") orientation = takeOrientation(bytes);
    bitmap = await createImageBitmap(orientation > 1 ? new Blob([bytes]) : blob,
      { colorSpaceConversion: isMap ? "none" : "default" });
  } catch {
    throw unreadable(name, head);
  }
  const [width, height] = sidesOf(bitmap, orientation);
  const { pixels, upload_pixels: mostPixels, body_bytes: mostBytes } = server.limits;
  const isTaken = blob.type && width * height <= mostPixels;
  const has16Bits = blob.type === "image/png" && bytes[24] === 16;
  // If the server shrank it, the command line would start from other pixels. A canvas has only 8
  // bits, though, which would cost more.
  const isTooLarge = (width * height > pixels && !has16Bits) || blob.size > mostBytes / 3;
  let content = { blob, width, height };
  if (!isTaken || isTooLarge || orientation > 1) {
    if (isMap && has16Bits) {
      throw new Fault(`“${name}” is too large to send with its 16 bits. Shrink it.`);
    }
    const type = blob.type === "image/jpeg" ? blob.type : "image/png";
    content = await redrawn(bitmap, orientation, type, Math.min(pixels, mostPixels));
    content.lost = isAnimated(bytes) ? "frames" : has16Bits ? "16 bits" : "";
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
