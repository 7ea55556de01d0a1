// The words and numbers beside the scan. Text from the server only ever goes into text nodes.

const LIVE_REASONS = 3, WEAK = 0.25; // Beside the strongest reason.
const SVG = "http://www.w3.org/2000/svg";
const DOUBTS = { distance: "it was near the limit of what the model knows", overflow: "it overflowed" };

export const $ = (id) => document.getElementById(id);
const percent = (share) => `${(100 * share).toFixed(0)}%`;
export const sentence = (text) => text.charAt(0).toUpperCase() + text.slice(1);

export function write(target, text) {
  const node = typeof target === "string" ? $(target) : target;
  if (node.textContent !== text) node.textContent = text;
}

function element(name, className, ...children) {
  const node = Object.assign(document.createElement(name), { className });
  node.append(...children);
  return node;
}

export function writeNotes(notes) {
  if ($("notes").textContent !== notes.join("")) $("notes").replaceChildren(...notes.map((note) => element("li", "", note)));
}

// The label is the server's. At an operating point, it need not be the most probable class.
export function writeVerdict({ label, classes, probabilities, calibrated, cut_off: cut, trace }) {
  if ($("classes").children.length !== classes.length) {
    $("classes").replaceChildren(...classes.map(() => element("div", "", ...["", "bar", ""].map((kind) => element("span", kind)))));
    $("trace").replaceChildren(...classes.map(() => document.createElementNS(SVG, "path")));
  }
  write("label", label);
  classes.forEach(([name, colour], index) => {
    const [title, bar, value] = $("classes").children[index].children, path = $("trace").children[index];
    write(title, name);
    write(value, percent(probabilities[index]));
    bar.style.setProperty("--share", percent(probabilities[index]));
    if (bar.classList.toggle("cut", Boolean(cut) && cut[0] === index)) bar.style.setProperty("--cut", percent(cut[1]));
    bar.style.color = path.style.color = colour;
    if (name === label) $("label").style.color = colour;
    if (trace) path.setAttribute("d", pathOf(trace, index));
  });
  const rule = cut && `${classes[cut[0]][0]} from ${+(100 * cut[1]).toPrecision(2)}%`;
  const basis = [trace && "last 10 s, smoothed", calibrated ? "calibrated" : "not calibrated", rule];
  write("basis", sentence(basis.filter(Boolean).join("; ")));
}

// The classes are stacked, so the colour of each moment is its verdict's.
function pathOf(points, index) {
  const step = ([x, values], at) => {
    const top = values.slice(0, index).reduce((sum, value) => sum + value, 0);
    return `M${x} ${top}H${points[at + 1]?.[0] ?? 1}v${values[index]}H${x}z`;
  };
  return points.map((point, at) => (point[1] ? step(point, at) : "")).join("");
}

// With `onChoice`, every reason is listed, as a button that shows where it is.
export function writeReasons({ lesion }, onChoice) {
  const all = lesion?.reasons ?? [], listed = onChoice ? all : all.filter(({ strength }) => strength >= WEAK).slice(0, LIVE_REASONS);
  const nodes = listed.map(({ name, named, strength, heat }) => {
    const node = element(onChoice ? "button" : "span", named ? "" : "unnamed", name);
    node.style.setProperty("--share", percent(strength));
    if (onChoice) {
      node.ariaPressed = "false";
      node.onclick = () => {
        const chosen = node.ariaPressed === "false";
        for (const each of nodes) each.ariaPressed = String(chosen && each === node);
        onChoice(chosen ? heat : undefined);
      };
    }
    return node;
  });
  write("seen", !listed.length ? "" : onChoice ? "What the model saw. Tap to see where." : "What the model sees");
  $("reasons").replaceChildren(...nodes);
}

export function writeFigures({ figures }) {
  const { shown, fps, p50, p99 } = figures ?? {};
  const latency = () => `latency p50 ${p50.toFixed(0)} ms, p99 ${p99.toFixed(0)} ms`;
  write("figures", shown ? `${shown.toFixed(0)} frames/s, ${fps.toFixed(0)} analysed · ${latency()}` : "");
}

export function writeDetails({ about, counts }, verdict) {
  const { meaning = "", heads, attention, words, windows, second_look: doubt } = verdict?.details ?? {};
  const signed = (weight) => (weight < 0 ? "" : "+") + weight.toPrecision(3);
  const rows = {
    "Visual words": words?.map(([id, weight]) => `${id}\u00a0(${signed(weight)})`).join(", "),
    Branches: heads?.map(([head, label, share]) => `${head}: ${label} ${percent(share)}`).join("; "),
    Attention: attention && `to the region of interest, by layer: ${attention.map(percent).join(", ")}`,
    Windows: windows && String(windows),
    "Second look": doubt && `in FP32, as ${DOUBTS[doubt] ?? "it was a close call"}`,
    Model: `${about.bundle.name}, ${about.device}, ${about.precision}, gate: ${about.gate}`,
    Frames: ["analysed", "declined", "not analysed"].map((name, at) => `${counts[at].toLocaleString("en")} ${name}`).join(", "),
  };
  write("meaning", meaning);
  const known = Object.entries(rows).filter(([, text]) => text);
  $("rows").replaceChildren(...known.flatMap(([name, text]) => [element("dt", "", name), element("dd", "", text)]));
}
