// The dialog that enlarges an image.

import { $, ask, setChoices } from "./dom.js";
import { isBusy, runJob } from "./job.js";
import { Fault } from "./messages.js";
import { addOns, connect, server } from "./server.js";

const PLAIN = "lanczos";

/** @param {import("./pictures.js").Picture} picture @param {string} title for the result */
export async function upscale(picture, title) {
  if (isBusy()) return;
  if (picture.lost) {
    throw new Fault(`This page can't send “${picture.name}” with all of its ${picture.lost}. `
      + "Enlarge it with `ortdiffusion upscale`.");
  }
  await connect();
  const ids = new Set(server.models.flatMap((each) => addOns("upscaler", each))
    .map(({ id }) => id));
  const [select, scale] = [$("upscale-with"), $("upscale-by")];
  setChoices(select, [...[...ids].map((id) => [id]), [PLAIN, "Plain resize"]], select.value);
  select.onchange = () => (scale.placeholder = select.value === PLAIN ? 2 : "its own");
  select.onchange();
  $("upscale-hint").hidden = ids.size > 0;
  if (!(await ask($("upscale-dialog")))) return;
  const fields = { upscaler: select.value, scale: scale.valueAsNumber || null };
  await runJob("v1/upscales", { fields, inputs: { image: [picture] } }, { title, unit: "Tile" });
}
