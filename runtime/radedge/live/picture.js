// Draws the scan and its overlay.

const HEAT_SIDE = 56;

const canvas = document.getElementById("scan"), frame = canvas.parentElement;
const pen = canvas.getContext("2d", { alpha: false });
const heatPen = new OffscreenCanvas(HEAT_SIDE, HEAT_SIDE).getContext("2d");
let shownWidth = 0; // The canvas's, on the page.
new ResizeObserver(([entry]) => (shownWidth = entry.contentRect.width)).observe(frame);

// The width and height that a picture may have, in the screen's own pixels.
export function room() {
  const { clientWidth, clientHeight } = frame.parentElement;
  return [clientWidth, clientHeight].map((side) => Math.round(side * devicePixelRatio));
}

export async function decode(jpeg) {
  const text = atob(jpeg), bytes = new Uint8Array(text.length);
  for (let i = 0; i < text.length; i++) bytes[i] = text.charCodeAt(i);
  return createImageBitmap(new Blob([bytes], { type: "image/jpeg" }));
}

// `verdict` may be missing. `heat` takes the place of its heat map.
export function draw({ picture, frame: index, aspect, region }, verdict, heat) {
  const { width } = picture, height = Math.round(picture.height * aspect);
  if (canvas.width !== width || canvas.height !== height) Object.assign(canvas, { width, height });
  frame.style.setProperty("--ratio", width / height);
  canvas.dataset.frame = index;
  pen.drawImage(picture, 0, 0, width, height);
  if (!verdict) return;

  const [left, top, right, bottom] = region, across = width / (right - left), down = height / (bottom - top);
  const place = ([x0, y0, x1, y1]) => [(x0 - left) * across, (y0 - top) * down, (x1 - x0) * across, (y1 - y0) * down];
  const line = Math.max(Math.round(width / (shownWidth || width)), 1);
  const outline = (box, strokeStyle, lineWidth) => Object.assign(pen, { strokeStyle, lineWidth }).strokeRect(...place(box));
  const { lesion } = verdict;
  if (lesion) {
    const { levels, area } = heat ?? lesion.heat;
    pen.globalCompositeOperation = "saturation"; // To grey, so that Doppler colour is not mistaken for the map.
    pen.fillRect(...place(area));
    pen.globalCompositeOperation = "source-over";
    pen.drawImage(heatOf(levels, lesion.colours), ...place(area));
  }
  for (const box of verdict.covered) outline(box, "#8f97a3", line);
  if (lesion) {
    outline(lesion.roi, "#000", 2 * line + 2);
    outline(lesion.roi, "#ffd640", 2 * line);
  }
}

function heatOf(levels, colours) {
  const image = heatPen.createImageData(HEAT_SIDE, HEAT_SIDE);
  const between = (values, at) => {
    const place = Math.min(Math.max(at, 0), values.length - 1), low = Math.floor(place);
    return values[low] + (values[Math.ceil(place)] - values[low]) * (place - low);
  };
  const cell = (pixel) => ((pixel + 0.5) * levels.length) / HEAT_SIDE - 0.5;
  const channels = [0, 1, 2].map((channel) => colours.map((colour) => colour[channel]));
  for (let x = 0; x < HEAT_SIDE; x++) {
    const column = levels.map((row) => between(row, cell(x)));
    for (let y = 0; y < HEAT_SIDE; y++) {
      const level = between(column, cell(y)) / 100, at = 4 * (y * HEAT_SIDE + x);
      channels.forEach((stops, channel) => (image.data[at + channel] = between(stops, level * (colours.length - 1))));
      image.data[at + 3] = 130 * (level - 0.1); // Fainter than in a saved picture, as the scan is read through it.
    }
  }
  heatPen.putImageData(image, 0, 0);
  return heatPen.canvas;
}
