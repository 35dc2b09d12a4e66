// A row for each layer and a cell for each expert. Its colour is where the expert is, and its strength how hot.

import { byId, make } from "./dom.js";
import { count } from "./format.js";

const HOMES = { g: ["gpu", "GPU"], h: ["host", "Host memory"], d: ["disk", "Disk"] };
const TALLEST_ROW = 24;
const SHORTEST_ROW = 4;
const FAINTEST = 0.3;

const canvas = byId("map");
let layers = [];
let pointer; // as shares of the canvas

function draw() {
  if (!layers.length || !canvas.clientWidth) return;
  const experts = layers[0].homes.length;
  const rowHeight = Math.max(Math.min(canvas.clientWidth / experts, TALLEST_ROW), SHORTEST_ROW);
  canvas.style.height = `${Math.round(rowHeight) * layers.length}px`;
  canvas.width = Math.round(canvas.clientWidth * devicePixelRatio);
  canvas.height = Math.round(canvas.clientHeight * devicePixelRatio);

  const swatches = [...byId("homes").querySelectorAll("i")];
  const colours = Object.fromEntries(swatches.map((swatch) => [swatch.className, getComputedStyle(swatch).backgroundColor]));
  const context = canvas.getContext("2d");
  const [width, height] = [canvas.width / experts, canvas.height / layers.length];
  const gap = Math.min(width, height) < 5 ? 0 : Math.ceil(Math.min(width, height) / 10);
  const hottest = Math.max(...layers.map(({ heat }) => Math.max(...heat, 1)));
  layers.forEach(({ homes, heat }, row) => {
    for (let column = 0; column < experts; ++column) {
      const [left, top] = [Math.round(column * width), Math.round(row * height)];
      const [right, bottom] = [Math.round((column + 1) * width), Math.round((row + 1) * height)];
      context.fillStyle = colours[HOMES[homes[column]][0]];
      context.globalAlpha = heat.length ? FAINTEST + (1 - FAINTEST) * Math.sqrt(heat[column] / hottest) : 1;
      context.beginPath();
      context.roundRect(left, top, right - left - gap, bottom - top - gap, 1.5 * gap);
      context.fill();
    }
  });
}

function describe() {
  const layer = pointer && layers[Math.floor(pointer.y * layers.length)];
  const expert = layer && Math.floor(pointer.x * layer.homes.length);
  const home = layer && HOMES[layer.homes[expert]];
  if (!home) return layers[0]?.heat.length ? "Stronger colours were used more of late." : "They all fit, so none moves.";
  const use = layer.heat.length ? `, likely in about ${layer.heat[expert]}% of steps` : "";
  return `Layer ${layer.layer}, expert ${expert}: ${home[1]}${use}`;
}

export function showExperts(latest) {
  layers = latest;
  byId("experts").hidden = !layers.length;
  if (!layers.length) return;
  const all = layers.map((layer) => layer.homes).join("");
  const key = ([letter, [className, name]]) => {
    const number = all.split(letter).length - 1;
    return number ? make("li", {}, make("i", { className }), name, make("span", {}, count(number))) : "";
  };
  byId("homes").replaceChildren(...Object.entries(HOMES).map(key));
  byId("experts-shape").textContent = `${layers[0].homes.length} in each of ${layers.length} layers`;
  byId("map-note").textContent = describe();
  draw();
}

canvas.onpointermove = canvas.onpointerdown = canvas.onpointerleave = ({ type, offsetX, offsetY }) => {
  pointer = type === "pointerleave" ? undefined : { x: offsetX / canvas.clientWidth, y: offsetY / canvas.clientHeight };
  byId("map-note").textContent = describe();
};
new ResizeObserver(() => requestAnimationFrame(draw)).observe(byId("experts"));
