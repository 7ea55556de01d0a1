// The page's states and buttons. It asks for one picture at a time.

import { $, sentence, write, writeDetails, writeFigures, writeNotes, writeReasons, writeVerdict } from "./panel.js";
import * as picker from "./picker.js";
import { decode, draw, room } from "./picture.js";

const STATES = {
  opening: "Opening", analysing: "Analysing", late: "Model too slow", blank: "Blank", declined: "Declined",
  unusable: "Unusable frame", stalled: "Stalled", lost: "Source lost", ended: "Ended", offline: "No connection",
  refused: "Refused", frozen: "Frozen", screen: "Whole screen",
};
const FREEZABLE = ["live", "analysing", "late"];
const READABLE = 250; // Milliseconds between changes of the reasons and figures.
const BOUNCE = 500; // A second press within this is a double tap, a glove's or a foot switch's.

const { body } = document, tab = crypto.getRandomValues(new Uint32Array(2)).join("");

let latest = null; // The last message about the video.
let shown = null; // The message whose picture is on screen.
let chosenHeat; // The map of the reason that was tapped.
let watching = null; // Aborts the loop that asks for pictures.
let expiries = [];
let written = { time: -Infinity };
let work = Promise.resolve(); // What buttons ask for is done in turn, so that no press is lost.

const state = () => body.dataset.state;
const isHeld = () => state() === "frozen" || state() === "screen";
const isOn = (id) => $(id).ariaPressed === "true";
const pause = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds));

function takeToken() {
  // A fragment is sent to no server, and is then taken out of the address bar.
  const token = new URLSearchParams(location.hash.slice(1)).get("token");
  if (!token) return;
  sessionStorage.setItem("token", encodeURIComponent(token));
  history.replaceState(null, "", location.pathname + location.search);
}

async function ask(path, fields, signal = AbortSignal.timeout(60000)) {
  const token = sessionStorage.getItem("token");
  const response = await fetch(path, {
    method: "POST",
    headers: { "Content-Type": "application/json", ...(token && { Authorization: `Bearer ${token}` }) },
    body: JSON.stringify({ tab, id: "", room: room(), ...fields }),
    signal,
  });
  const message = await response.json();
  if (!response.ok) {
    const cause = response.status !== 401 ? "" : token ? "The token is wrong. " : "A token is needed. ";
    throw Object.assign(new Error(cause + sentence(message.error)), { refused: true });
  }
  if (message.jpeg) message.picture = await decode(message.jpeg);
  return message;
}

async function watch() {
  const { signal } = (watching = new AbortController());
  let id = "";
  while (!signal.aborted) {
    const asked = performance.now();
    const request = new AbortController(), giveUp = () => request.abort();
    const timer = setTimeout(giveUp, 5000);
    signal.addEventListener("abort", giveUp);
    try {
      const message = await ask("next", { id }, request.signal);
      if (signal.aborted) return;
      id = message.id;
      receive(message, asked);
      // So that the page does not flash when a frame is declined now and then.
      if (!message.picture && message.state === "declined") await pause(READABLE);
      await new Promise(requestAnimationFrame); // A hidden page asks for nothing.
    } catch (error) {
      if (signal.aborted) return;
      if (error.refused) show({ state: "refused", reason: error.message });
      else show({ state: "offline", reason: "The server does not answer. Trying again." });
      await pause(1000);
    } finally {
      clearTimeout(timer);
      signal.removeEventListener("abort", giveUp);
    }
  }
}

function receive(message, asked) {
  latest = message;
  write("source", message.about.source);
  write("notice", message.about.notice ?? "");
  if (!message.picture) return show(message);
  // The page takes a picture and a verdict down by itself, in case the server or the network has hung.
  const left = ({ life }) => asked + 1000 * life - performance.now();
  const stalled = () => show({ state: "stalled", reason: "No current frame has arrived." });
  const late = () => ({ ...message, state: "late", reason: "No current verdict has arrived.", verdict: null });
  if (left(message) <= 0) return stalled();
  const expire = () => {
    show(late());
    expiries.push(setTimeout(stalled, left(message)));
  };
  const ending = message.verdict && left(message.verdict) < left(message) - 1;
  if (ending && left(message.verdict) <= 0) return expire();
  show(message);
  expiries.push(ending ? setTimeout(expire, left(message.verdict)) : setTimeout(stalled, left(message)));
}

// All that is on screen follows from one message.
function show(message) {
  const { picture, verdict, warning, reason = "" } = message, before = state();
  holdExpiry();
  if (shown?.picture !== picture) shown?.picture.close();
  shown = picture ? message : null;
  if (before !== message.state) body.dataset.state = message.state;
  body.toggleAttribute("data-picture", Boolean(picture));
  body.toggleAttribute("data-stuck", Boolean(warning));
  const playing = warning ? "Stuck picture" : latest?.about.recorded ? "Playback" : "Live";
  write("state", picture && !isHeld() ? playing : STATES[message.state]);
  write("status", STATES[message.state] ?? "");
  write(picture ? "why" : "reason", sentence(reason));
  write("warning", warning ?? "");
  $("warning").hidden = !warning;
  $("hand").hidden = !message.by_hand;
  writeNotes(verdict?.notes ?? message.notes ?? []);
  if (verdict) writeVerdict(verdict);
  if (before !== message.state || verdict?.scene !== written.scene || performance.now() - written.time > READABLE) {
    written = { time: performance.now(), scene: verdict?.scene };
    if (verdict) writeReasons(verdict, isHeld() && showReason);
    writeFigures(message);
    showDetails();
  }
  redraw();
  write("freeze", { frozen: "Resume", screen: "Done" }[state()] ?? "Freeze");
  const freezable = picture && FREEZABLE.includes(state());
  $("freeze").ariaDisabled = String(!(freezable || isHeld()));
  $("save").ariaDisabled = String(!(freezable || state() === "frozen"));
  $("area").ariaDisabled = String(!latest?.has_screen || ["offline", "refused"].includes(state()));
  $("area").ariaPressed = String(state() === "screen");
  $("overlay").ariaDisabled = $("details").ariaDisabled = String(state() === "screen");
}

function redraw() {
  if (!shown) return;
  const verdict = isOn("overlay") ? shown.verdict : null;
  draw(shown, verdict, chosenHeat);
  $("roi").hidden = !verdict?.lesion;
  $("covered").hidden = !verdict?.covered.length;
}

function showReason(heat) {
  chosenHeat = heat;
  $("overlay").ariaPressed = "true";
  redraw();
}

function showDetails() {
  $("facts").hidden = !(latest && isOn("details"));
  if (!$("facts").hidden) writeDetails(latest, shown?.verdict);
}

function holdExpiry() {
  expiries.forEach(clearTimeout);
  expiries = [];
}

// Stops the video on the picture that is on screen, and shows what `request` gives in its place.
async function hold(request) {
  watching.abort();
  holdExpiry();
  try {
    const message = await request();
    chosenHeat = undefined;
    show(message);
  } catch (error) {
    resume();
    throw error;
  }
}

async function freeze() {
  if (!shown) throw Object.assign(new Error("There is no picture."), { refused: true });
  const { id } = shown;
  await hold(async () => ({ ...(await ask("freeze", { id })), id, state: "frozen" }));
  write("source", `Not live: frame ${shown.frame + 1}, ${shown.clock}`);
}

function resume() {
  chosenHeat = undefined;
  picker.close();
  // Focus would be lost with the button that has it.
  if (document.activeElement.matches("#reasons *, #box *, #automatic")) $("freeze").focus();
  write("source", "");
  show({ state: "opening", reason: "Waiting for the next frame." });
  watch();
}

async function save() {
  if (state() !== "frozen") await freeze();
  return `Saved as ${(await ask("save", { id: shown.id })).folder}`;
}

async function showScreen() {
  await hold(async () => ({ ...(await ask("screen")), state: "screen" }));
  write("source", "Not live, not analysed and not saved");
  write("pick", "");
  picker.open(shown.region, shown.area, (box) => attempt(() => setArea(box), "Not set"));
}

async function setArea(box) {
  if (state() !== "screen") return "";
  try {
    const { unkept } = await ask("area", { id: shown.id, box });
    shown.area = box;
    write("pick", box ? `As options: --size ${shown.id} --region ${box}` : "");
    if (!box) resume();
    if (unkept) return { failure: `The scan area is changed, but only until a restart. ${unkept}` };
    return box ? "The scan area is set, and will be kept." : "The scan area is automatic again.";
  } catch (error) {
    picker.show(shown.area);
    throw error;
  }
}

// `action` may give a message, or { failure }.
function attempt(action, failure) {
  const report = (text, failed) => Object.assign($("outcome"), { textContent: text, className: failed ? "failed" : "" });
  work = work.then(async () => {
    report("");
    try {
      const outcome = (await action()) ?? "";
      report(outcome.failure ?? outcome, outcome.failure);
      // Under moving video, good news soon goes.
      if (!isHeld() && !outcome.failure) setTimeout(() => $("outcome").textContent === outcome && report(""), 4000);
    } catch (error) {
      report(`${failure}. ${error.refused ? error.message : "The server does not answer."}`, true);
    }
  });
}

function toggle(id, then) {
  $(id).ariaPressed = String(!isOn(id));
  then();
}

const ACTIONS = {
  freeze: () => attempt(() => (isHeld() ? resume() : freeze()), "Not frozen"),
  save: () => attempt(save, "Not saved"),
  area: () => attempt(() => (state() === "screen" ? resume() : showScreen()), "Not shown"),
  automatic: () => attempt(() => setArea(null), "Not changed"),
  overlay: () => toggle("overlay", redraw),
  details: () => toggle("details", showDetails),
};
const pressed = {};

// A button is never `disabled`, which would take the focus from it.
function press({ id, ariaDisabled }, { timeStamp }) {
  if (ariaDisabled === "true" || timeStamp - pressed[id] < BOUNCE) return;
  pressed[id] = timeStamp;
  ACTIONS[id]();
}

for (const button of document.querySelectorAll("nav button")) {
  // As the finger lands: the picture moves on before it lifts, and a glove that slides gives no click.
  button.onpointerdown = (event) => event.button === 0 && press(button, event);
  button.onclick = (event) => event.detail === 0 && press(button, event);
  button.oncontextmenu = () => false;
}
document.onkeydown = (event) => {
  if (event.ctrlKey || event.metaKey || event.altKey) return;
  if (event.repeat) return event.key !== "Enter"; // Held down, it would click again and again.
  const key = event.key.toLowerCase(), button = [...document.querySelectorAll("nav button")].find((each) => each.ariaKeyShortcuts === key);
  if (button) press(button, event);
  else if (key === " " && event.target === body) press($("freeze"), event);
  else if (key === "escape" && !$("facts").hidden && state() !== "screen") toggle("details", showDetails);
  else if (key === "escape" && isHeld()) press($("freeze"), event);
};
// A hidden page's timers are put off, so it would come back with its last verdict.
document.onvisibilitychange = () => shown && !isHeld() && show({ state: "opening", reason: "Waiting for the next frame." });
window.onhashchange = takeToken;
takeToken();
watch();
