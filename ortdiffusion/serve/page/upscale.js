// The dialog that enlarges a picture.

import { $, ask, setChoices } from "./dom.js";
import { isBusy, runJob } from "./job.js";
import { addOns, connect, server } from "./server.js";

const PLAIN = "lanczos";

/** @param {import("./pictures.js").Picture} picture @param {string} title for the result */
export async function upscale(picture, title) {
  if (isBusy()) return;
  await connect();
  const scales = new Map(server.models.flatMap((each) => addOns("upscaler", each))
    .map(({ id, scale }) => [id, scale]));
  const select = $("upscale-with");
  const choices = [...[...scales.keys()].map((id) => [id]), [PLAIN, "Plain resize"]];
  setChoices(select, choices, select.value);
  select.onchange = () => ($("upscale-by").value = scales.get(select.value) ?? 2);
  select.onchange();
  $("upscale-hint").hidden = scales.size > 0;
  if (!(await ask($("upscale-dialog")))) return;
  const fields = { upscaler: select.value, scale: $("upscale-by").valueAsNumber };
  await runJob("v1/upscales", { fields, inputs: { image: [picture] } }, { title, unit: "Tile" });
}
