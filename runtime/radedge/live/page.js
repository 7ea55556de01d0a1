// Asks for one frame at a time. Text from the server only ever goes into textContent.

const STATES = {
  opening: "Opening", blank: "Blank", declined: "Declined", unusable: "Unusable frame", stalled: "Stalled",
  lost: "Source lost", ended: "Ended", offline: "No connection", refused: "Refused",
};
const HEAT = [[150, 20, 130], [240, 70, 40], [255, 170, 20], [255, 245, 150]]; // As in the saved pictures.
const HEAT_SIDE = 56;
const LIVE_WORDS = 5;
const READABLE = 250; // Milliseconds between changes of the words and figures.

const $ = (id) => document.getElementById(id);
const pen = $("scan").getContext("2d", { alpha: false });
const heatPen = new OffscreenCanvas(HEAT_SIDE, HEAT_SIDE).getContext("2d");
const tab = crypto.getRandomValues(new Uint32Array(2)).join("");

let shown = null; // The live message on screen.
let frozen = null; // The id of the frozen frame.
let screen = null; // The whole screen, while it is shown for choosing a region.
let watching = null; // Aborts the loop that asks for frames.
let busy = false;
let expiry = 0;
let written = -Infinity;
let corner = null; // Where a drag over the scan began.

function takeToken() {
  // A fragment is sent to no server, and is then taken out of the address bar.
  const token = new URLSearchParams(location.hash.slice(1)).get("token");
  if (!token) return;
  sessionStorage.setItem("token", token);
  history.replaceState(null, "", location.pathname);
}

async function ask(path, id, signal) {
  const response = await fetch(path, {
    method: "POST",
    headers: { "Content-Type": "application/json", Authorization: `Bearer ${sessionStorage.getItem("token")}` },
    body: JSON.stringify({ tab, id }),
    signal,
  });
  const message = await response.json();
  if (!response.ok) throw Object.assign(new Error(message.error), { refused: true });
  if (message.jpeg) {
    const text = atob(message.jpeg), bytes = new Uint8Array(text.length);
    for (let i = 0; i < text.length; i++) bytes[i] = text.charCodeAt(i);
    message.picture = await createImageBitmap(new Blob([bytes], { type: "image/jpeg" }));
  }
  return message;
}

async function watch() {
  watching?.abort();
  const { signal } = (watching = new AbortController());
  let id = "";
  while (!signal.aborted) {
    const asked = performance.now();
    const request = new AbortController(), giveUp = () => request.abort();
    const timer = setTimeout(giveUp, 5000);
    signal.addEventListener("abort", giveUp);
    try {
      const message = await ask("next", id, request.signal);
      if (signal.aborted) return;
      id = message.id;
      receive(message, asked + 1000 * message.life - performance.now());
      message.picture?.close();
      // So that the page does not flash when frames are declined now and then.
      if (message.state === "declined") await new Promise((resolve) => setTimeout(resolve, READABLE));
      await new Promise(requestAnimationFrame); // A hidden page asks for nothing.
    } catch (error) {
      if (signal.aborted) return;
      if (error.refused) showGap("refused", error.message);
      else showGap("offline", "The server does not answer. Trying again.");
      await new Promise((resolve) => setTimeout(resolve, 1000));
    } finally {
      clearTimeout(timer);
      signal.removeEventListener("abort", giveUp);
    }
  }
}

function receive(message, life) {
  const { about, counts, figures } = message;
  const late = () => showGap("stalled", "No current frame has arrived.");
  write("source", about.source);
  write("notice", about.notice ?? "");
  $("notice").hidden = !about.notice;
  write("provenance", `${about.bundle.name}, ${about.device}, ${about.precision}, gate: ${about.gate}`);
  $("whole").hidden = !message.has_screen;
  const totals = ["analysed", "declined", "dropped"].map((name, at) => `${counts[at].toLocaleString("en")} ${name}`).join(", ");
  if (message.state !== "live") {
    showGap(message.state, message.reason);
    return write("figures", totals);
  }
  if (life <= 0) return late();
  // The page takes a verdict down by itself, in case the server or the network has hung.
  clearTimeout(expiry);
  expiry = setTimeout(late, life);
  if (!shown || performance.now() - written > READABLE) {
    written = performance.now();
    writeWords(message.words.slice(0, LIVE_WORDS));
    const pace = figures.fps
      ? `${figures.fps.toFixed(1)} frames/s · latency p50 ${figures.p50.toFixed(0)} ms, p99 ${figures.p99.toFixed(0)} ms · `
      : "";
    write("figures", pace + totals);
  }
  shown = message;
  drawScan(message);
  write("covered", `Covered by ${message.windows} window${message.windows > 1 ? "s" : ""}`);
  writeVerdict(message, (index) => trace(message, index));
  setState("live", about.recorded ? "Playback" : "Live");
}

function showGap(state, reason) {
  clearTimeout(expiry);
  shown = null;
  write("reason", reason.charAt(0).toUpperCase() + reason.slice(1));
  write("figures", "");
  setState(state, STATES[state]);
}

function setState(state, text) {
  if (document.body.dataset.state !== state) document.body.dataset.state = state;
  write("state", text);
  setButtons();
}

function setButtons() {
  write("freeze", frozen || screen ? "Resume" : "Freeze");
  $("save").disabled = busy || !(shown || frozen);
  $("freeze").disabled = busy || !(shown || frozen || screen);
  $("heat").disabled = $("whole").disabled = Boolean(frozen || screen);
}

function write(target, text) {
  const node = typeof target === "string" ? $(target) : target;
  if (node.textContent !== text) node.textContent = text;
}

function element(name, ...children) {
  const node = document.createElement(name);
  node.append(...children);
  return node;
}

function fill(table, rows) {
  $(table).replaceChildren(...rows.map((row) => element("tr", ...row.map((cell) => element("td", cell)))));
}

const percent = (share) => `${(100 * share).toFixed(0)}%`;

function writeWords(words) {
  const signed = (weight) => (weight < 0 ? "" : "+") + weight.toPrecision(3);
  fill("words", words.map(([id, weight, term]) => [`Word ${id}`, term ?? "", signed(weight)]));
}

function writeVerdict({ classes, probabilities, notes }, pathOf) {
  const [label, colour] = classes[probabilities.indexOf(Math.max(...probabilities))];
  write("label", label);
  $("label").style.color = colour;
  if ($("classes").children.length !== classes.length) $("classes").replaceChildren(...classes.map(classRow));
  classes.forEach(([name, own], index) => {
    const [title, value, chart] = $("classes").children[index].children;
    write(title, name);
    write(value, percent(probabilities[index]));
    chart.style.color = own;
    chart.firstChild.setAttribute("d", pathOf(index));
  });
  if ($("notes").textContent !== notes.join("")) $("notes").replaceChildren(...notes.map((note) => element("li", note)));
}

function classRow() {
  const [chart, path] = ["svg", "path"].map((name) => document.createElementNS("http://www.w3.org/2000/svg", name));
  chart.setAttribute("viewBox", "0 -0.05 1 1.1");
  chart.setAttribute("preserveAspectRatio", "none");
  chart.append(path);
  return element("div", element("span"), element("span"), chart);
}

function trace({ trace: points, probabilities }, index) {
  const all = [...points, [1, probabilities]];
  return all.map(([x, values], at) => (values ? `${all[at - 1]?.[1] ? "L" : "M"}${x} ${1 - values[index]}` : "")).join("");
}

function drawPicture({ picture, frame, aspect = 1 }) {
  const { canvas } = pen, { width } = picture, height = Math.round(picture.height * aspect);
  if (canvas.width !== width || canvas.height !== height) Object.assign(canvas, { width, height });
  canvas.dataset.frame = frame;
  pen.drawImage(picture, 0, 0, width, height);
}

function drawScan(message) {
  drawPicture(message);
  const { width, height } = pen.canvas, [left, top, right, bottom] = message.region;
  const across = width / (right - left), down = height / (bottom - top);
  const place = ([x0, y0, x1, y1]) => [(x0 - left) * across, (y0 - top) * down, (x1 - x0) * across, (y1 - y0) * down];
  const area = place(message.analysed_area), line = Math.ceil(Math.max(width, height) / 700);
  if ($("heat").getAttribute("aria-pressed") === "true") {
    pen.globalCompositeOperation = "saturation"; // To grey, so that Doppler colour is not mistaken for the map.
    pen.fillRect(...area);
    pen.globalCompositeOperation = "source-over";
    pen.drawImage(heatOf(message.heat_map), ...area);
  }
  const roi = place(message.roi);
  const covered = message.covered.map((box) => [place(box), "#8a929e", line]);
  for (const [box, colour, thickness] of [...covered, [area, "#56beff", line], [roi, "#000", 2 * line + 2], [roi, "#ffd640", 2 * line]]) {
    Object.assign(pen, { strokeStyle: colour, lineWidth: thickness });
    pen.strokeRect(...box);
  }
}

function heatOf(map) {
  const image = heatPen.createImageData(HEAT_SIDE, HEAT_SIDE), peak = Math.max(...map.flat(), 1e-30);
  const between = (values, at) => {
    const place = Math.min(Math.max(at, 0), values.length - 1), low = Math.floor(place);
    return values[low] + (values[Math.ceil(place)] - values[low]) * (place - low);
  };
  const cell = (pixel) => ((pixel + 0.5) * map.length) / HEAT_SIDE - 0.5;
  const channels = [0, 1, 2].map((channel) => HEAT.map((colour) => colour[channel]));
  for (let x = 0; x < HEAT_SIDE; x++) {
    const column = map.map((row) => between(row, cell(x)));
    for (let y = 0; y < HEAT_SIDE; y++) {
      const level = between(column, cell(y)) / peak, at = 4 * (y * HEAT_SIDE + x);
      channels.forEach((stops, channel) => (image.data[at + channel] = between(stops, level * (HEAT.length - 1))));
      image.data[at + 3] = 130 * (level - 0.1); // Fainter than in a still, as the scan is being read through it.
    }
  }
  heatPen.putImageData(image, 0, 0);
  return heatPen.canvas;
}

async function freeze() {
  const { id } = shown;
  watching.abort();
  try {
    const message = await ask("freeze", id, AbortSignal.timeout(15000));
    clearTimeout(expiry);
    [frozen, shown] = [id, null];
    drawPicture(message);
    writeVerdict(message, (index) => `M0 -1H${message.probabilities[index]}V2H0z`);
    writeWords(message.words);
    fill("heads", [
      ...message.heads.map(([head, label, share]) => [head, label, percent(share)]),
      ["attention", `to the ROI, by layer: ${message.attention.map(percent).join(", ")}`, ""],
    ]);
    write("source", `Not live: frame ${message.frame}, from ${message.clock}`);
    write("figures", "");
    setState("frozen", "Frozen");
  } catch (error) {
    resume();
    throw error;
  }
}

async function showScreen() {
  const message = await ask("screen", "", AbortSignal.timeout(15000));
  watching.abort();
  clearTimeout(expiry);
  [screen, shown] = [message, null];
  drawPicture(message);
  write("source", "Not live, not analysed and not saved");
  write("pick", "Drag across the scan, to get the options that fix its area.");
  setState("screen", "Whole screen");
}

function resume() {
  frozen = screen = null;
  write("pick", "");
  write("source", "");
  showGap("opening", "Waiting for the next frame.");
  watch();
}

async function save() {
  if (!frozen) await freeze();
  return `Saved as ${(await ask("save", frozen, AbortSignal.timeout(60000))).folder}`;
}

async function attempt(action, failure) {
  const report = (text, failed) => Object.assign($("outcome"), { textContent: text, className: failed ? "failed" : "" });
  busy = true;
  setButtons();
  report("");
  try {
    report((await action()) ?? "");
  } catch (error) {
    report(`${failure}. ${error.refused ? error.message : "The server does not answer."}`, true);
  }
  busy = false;
  setButtons();
}

function pointOf({ offsetX, offsetY }) {
  const { clientWidth, clientHeight, width, height } = pen.canvas, [left, top, right, bottom] = (screen ?? shown).region;
  const scale = Math.min(clientWidth / width, clientHeight / height);
  const along = (offset, room, side, start, end) =>
    Math.round(start + (end - start) * Math.min(Math.max(0.5 + (offset - room / 2) / (scale * side), 0), 1));
  return [along(offsetX, clientWidth, width, left, right), along(offsetY, clientHeight, height, top, bottom)];
}

function pick(event) {
  if (!(screen ?? shown) || !corner) return;
  const [x, y] = pointOf(event), [startX, startY] = corner;
  const box = [Math.min(x, startX), Math.min(y, startY), Math.max(x, startX), Math.max(y, startY)];
  write("pick", x !== startX && y !== startY ? `--size ${(screen ?? shown).size.join("x")} --region ${box}` : "");
  corner = null;
}

$("freeze").onclick = () => attempt(frozen || screen ? resume : freeze, "Not frozen");
$("save").onclick = () => attempt(save, "Not saved");
$("whole").onclick = () => attempt(showScreen, "Not shown");
$("heat").onclick = () => $("heat").setAttribute("aria-pressed", $("heat").getAttribute("aria-pressed") !== "true");
$("scan").onpointerdown = (event) => {
  corner = (screen ?? shown) && pointOf(event);
  event.target.setPointerCapture(event.pointerId); // The drag may end beyond the edge.
};
$("scan").onpointerup = pick;
// A hidden page's timers are put off, so it would come back with its last verdict.
document.onvisibilitychange = () => shown && showGap("opening", "Waiting for the next frame.");
window.onhashchange = takeToken;
takeToken();
watch();
