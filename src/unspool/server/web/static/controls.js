// The sampling panel, built from what the stages declare.
import { byId, element } from "./dom.js";

const changed = {};

function slider({ name, help, low, high, whole }, value) {
  const shown = element("output", {}, String(value));
  const step = whole ? 1 : 10 ** Math.floor(Math.log10((high - low) / 50));
  const input = element("input", { type: "range", name, min: Math.min(low, value), max: Math.max(high, value), step, value, "aria-label": name });
  input.oninput = () => (shown.value = changed[name] = input.valueAsNumber);
  return element("label", { title: help }, name, shown, input);
}

export function buildControls({ controls, presets }) {
  function draw() {
    const preset = presets[byId("preset").value];
    const valueOf = (one) => (preset ? (preset[one.name] ?? one.default) : one.value);
    for (const name of Object.keys(changed)) delete changed[name];
    byId("controls").replaceChildren(
      ...controls.map(({ stage, sliders }) =>
        element("details", { open: sliders.some((one) => valueOf(one) !== one.default) },
          element("summary", {}, stage), sliders.map((one) => slider(one, valueOf(one))))),
    );
  }
  byId("preset").append(...Object.keys(presets).map((name) => element("option", {}, name)));
  byId("preset").onchange = draw;
  draw();
}

export function chosenSettings() {
  const options = { ...changed, max_tokens: byId("max-tokens").valueAsNumber || null };
  return { options, preset: byId("preset").value || null, odds: byId("odds").checked };
}
