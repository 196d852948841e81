// Draws an image from an ortdiffusion export with onnxruntime-node, as docs/format.md describes.
// It runs Euler's sampler on the CPU, and takes graphs with float32 inputs and a batch of one.

import { readFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { parseArgs } from "node:util";
import { Tokenizer } from "@huggingface/tokenizers";
import { PNG } from "pngjs";

process.env.ORT_DISABLE_TELEMETRY ??= "1"; // before ONNX Runtime loads
const { InferenceSession, Tensor } = await import("onnxruntime-node");

const USAGE = `Usage: node draw.js FOLDER PROMPT [-o FILE.png] [--negative TEXT] [--steps N]
  [--guidance X] [--width N] [--height N] [--noise FILE of raw float32 values]`;

const readJson = (...path) => JSON.parse(readFileSync(join(...path), "utf8"));
const range = (count) => Array.from({ length: count }, (_, i) => i);
const floats = (values, dims) => new Tensor("float32", Float32Array.from(values), dims);
const integers = (values, dims) => new Tensor("int32", Int32Array.from(values), dims);

function check(holds, message) {
  if (holds) return;
  console.error(message);
  process.exit(2);
}

const names = ["negative", "steps", "guidance", "width", "height", "noise"];
const options = Object.fromEntries(names.map((name) => [name, { type: "string" }]));
options.output = { type: "string", short: "o", default: "image.png" };
const { values: given, positionals } = parseArgs({ options, allowPositionals: true });
check(positionals.length === 2, USAGE);
const [folder, prompt] = positionals;

const {
  format_version,
  family,
  files,
  parts,
  recipe,
  static: fixed,
} = readJson(folder, "ortdiffusion.json");
check(format_version <= 6, `This client reads export formats 1 to 6, not ${format_version}.`);
const hasWords = Object.keys(files).some((name) => name.endsWith("/embeddings.safetensors"));
check(!hasWords, "This client can't read the export's embeddings. Use ortdiffusion generate.");
check(
  recipe?.needs.every((name) => name in parts),
  "The export is an add-on, or lacks parts. Give a whole model.",
);
const { defaults, conditioning, latents, training } = recipe;
const isPlain = !recipe.is_refiner && !recipe.is_inpainting && defaults.sampler !== "lcm";
check(isPlain, "This client runs no refiner, inpainting model or LCM. Use ortdiffusion generate.");
const hasFilter = Object.values(parts).some((part) => part.role === "filter");
check(!hasFilter, "This client can't run the export's safety filter. Use ortdiffusion generate.");

const setting = (name) => Number(given[name] ?? defaults[name]);
const [steps, guidance, width, height] = ["steps", "guidance", "width", "height"].map(setting);
check(Number.isInteger(steps) && steps > 0 && Number.isFinite(guidance), USAGE);
const fits = (side) => side > 0 && side % recipe.side_multiple === 0;
check(
  fits(width) && fits(height),
  `Give a width and height in multiples of ${recipe.side_multiple}.`,
);
const [rows, columns] = [height / latents.downscale, width / latents.downscale];
const shape = [1, latents.channels, rows, columns];

const sessions = {};
async function run(part, inputs) {
  sessions[part] ??= await InferenceSession.create(join(folder, part, "model.onnx"));
  return sessions[part].run(inputs);
}

// Returns a text encoder's outputs, and the number of tokens before the padding.
async function encode(part, text) {
  const rules = parts[part].tokenization;
  const tokenizer = new Tokenizer(readJson(folder, rules.folder, "tokenizer.json"), {});
  const all = tokenizer.encode(rules.prefix + text + rules.suffix).ids;
  const ids = all.slice(0, rules.length);
  const count = ids.length;
  if (all.length > count) console.error(`The prompt is cut to ${count} of ${all.length} tokens.`);
  if (family !== "z-image") ids[count - 1] = all.at(-1); // CLIP's end token
  while (rules.padded && ids.length < rules.length) ids.push(rules.pad_id);
  return { ...(await run(part, { input_ids: integers(ids, [1, ids.length]) })), count };
}

// For each family, a function that returns the denoiser's inputs for a prompt.
const promptInputs = {
  async sd(text) {
    return { encoder_hidden_states: (await encode("text_encoder", text)).last_hidden_state };
  },
  async sdxl(text) {
    const outputs = [await encode("text_encoder", text), await encode("text_encoder_2", text)];
    const states = outputs.map((each) => each.penultimate_hidden_state);
    const tokens = states[0].dims[1];
    const row = (i) =>
      states.flatMap((s) => [...s.data.subarray(i * s.dims[2], (i + 1) * s.dims[2])]);
    const joined = range(tokens).flatMap(row);
    return {
      encoder_hidden_states: floats(joined, [1, tokens, joined.length / tokens]),
      text_embeds: outputs[1].text_embeds,
      time_ids: floats([height, width, 0, 0, height, width], [1, 6]),
    };
  },
  async "z-image"(text) {
    const { prompt_embeds: embeds, count } = await encode("text_encoder", text);
    const [tokens, features] = [fixed?.sequence_length ?? count, embeds.dims[2]];
    const values = new Float32Array(tokens * features);
    values.set(embeds.data.subarray(0, count * features));
    const inputs = { prompt_embeds: floats(values, [1, tokens, features]) };
    if (parts.transformer.takes_prompt_length) inputs.prompt_length = integers([count], [1]);
    return inputs;
  },
}[family];
check(promptInputs, `This client doesn't know the family ${family}. Use ortdiffusion generate.`);

// Returns a function from a step's inputs to the denoiser's guided output.
async function guided(part, output, neutralScale) {
  const call = async (step, inputs) => (await run(part, { ...step, ...inputs }))[output].data;
  const positive = await promptInputs(prompt);
  if (guidance <= neutralScale) return (step) => call(step, positive);
  const negative = await promptInputs(given.negative ?? "");
  if (given.negative === undefined && conditioning.zero_absent_negative) {
    negative.encoder_hidden_states.data.fill(0);
    negative.text_embeds.data.fill(0);
  }
  return async (step) => {
    const [p, n] = [await call(step, positive), await call(step, negative)];
    return p.map((_, j) => p[j] + (guidance - neutralScale) * (p[j] - n[j]));
  };
}

async function denoiseWithUnet(noise) {
  const { sigmas, spacing, steps_offset, prediction } = training;
  const total = sigmas.length;
  const roundToEven = (value) => (value % 2 === 0.5 ? Math.floor(value) : Math.round(value));
  const timestepAt = {
    trailing: (i) => roundToEven(total - (i * total) / steps) - 1,
    leading: (i) => (steps - 1 - i) * Math.floor(total / steps) + steps_offset,
    linspace: (i) => ((total - 1) * (steps - 1 - i)) / (steps - 1 || 1),
  }[spacing ?? "linspace"];
  const t = range(steps).map(timestepAt);
  const table = (index) => sigmas[Math.min(index, total - 1)];
  const sigmaAt = (at) => table(Math.floor(at)) * (1 - (at % 1)) + table(Math.ceil(at)) * (at % 1);
  const sigma = [...t.map(sigmaAt), 0];

  const predict = await guided("unet", "out_sample", 1);
  let x = noise.map(
    (value) => value * (spacing === "leading" ? Math.hypot(sigma[0], 1) : sigma[0]),
  );
  for (const i of range(steps)) {
    const c = 1 / Math.hypot(sigma[i], 1);
    const sample = floats(
      x.map((value) => c * value),
      shape,
    );
    const output = await predict({ sample, timestep: floats([t[i]], [1]) });
    const [skip, weight] = prediction === "v" ? [c * c, c * sigma[i]] : [1, sigma[i]];
    x = x.map((value, j) => {
      const clean = skip * value - weight * output[j];
      return clean + ((value - clean) * sigma[i + 1]) / sigma[i];
    });
  }
  return x;
}

async function denoiseWithFlow(noise) {
  let shift = training.flow_shift;
  if (training.dynamic_shift) {
    const { intercept, slope, patch, is_exponential } = training.dynamic_shift;
    const line = intercept + (slope * rows * columns) / patch ** 2;
    shift = is_exponential ? Math.exp(line) : line;
  }
  const even = range(steps + 1).map((i) => (steps - i) / steps);
  const t = even.map((u) => (shift * u) / (1 + (shift - 1) * u));
  if (training.last_time && steps > 1) {
    const stretch = (1 - training.last_time) / (1 - t[steps - 1]);
    for (const i of range(steps)) t[i] = 1 - (1 - t[i]) * stretch;
  }

  const predict = await guided("transformer", "sample", 0);
  let x = noise;
  for (const i of range(steps)) {
    const latent_model_input = floats(x, [1, latents.channels, 1, rows, columns]);
    const output = await predict({ latent_model_input, timestep: floats([1 - t[i]], [1]) });
    x = x.map((value, j) => value + (t[i] - t[i + 1]) * output[j]);
  }
  return x;
}

function firstNoise() {
  const length = latents.channels * rows * columns;
  const normal = () =>
    Math.sqrt(-2 * Math.log(1 - Math.random())) * Math.cos(2 * Math.PI * Math.random());
  if (given.noise === undefined) return Float32Array.from({ length }, normal);
  const bytes = readFileSync(given.noise);
  check(bytes.length === 4 * length, `Give --noise a file of ${length} float32 values.`);
  return Float32Array.from({ length }, (_, j) => bytes.readFloatLE(4 * j));
}

async function decode(x) {
  const { scale, shift } = parts.vae_decoder.scaled_latents ? { scale: [1], shift: [0] } : latents;
  const channel = (j) => Math.floor(j / (rows * columns)) % scale.length;
  const unscaled = x.map((value, j) => value / scale[channel(j)] + shift[channel(j)]);
  const { sample } = await run("vae_decoder", { latent_sample: floats(unscaled, shape) });
  check(sample.data.every(Number.isFinite), "The image isn't finite. Lower the guidance.");
  const area = width * height;
  const rgba = new Uint8ClampedArray(4 * area).fill(255); // this array rounds and clamps
  sample.data.forEach((value, j) => {
    rgba[4 * (j % area) + Math.floor(j / area)] = 255 * (value / 2 + 0.5);
  });
  return PNG.sync.write({ width, height, data: Buffer.from(rgba.buffer) });
}

const denoise = training.prediction === "flow" ? denoiseWithFlow : denoiseWithUnet;
writeFileSync(given.output, await decode(await denoise(firstNoise())));
console.log(given.output);
