// Slices and frames with their boxes, scrolled by wheel or drag, and a study's views hung side by side.
//
// A picture is an SVG in the pixels of its input, so zooming is a change of its viewBox.

const SVG = "http://www.w3.org/2000/svg";
const WHEEL_STEP = 40; // CSS pixels for one slice.
const DRAG_STEP = 18;
const PRELOADED = 3; // Slices on each side, so that scrolling never shows a gap.
const PROJECTIONS = ["CC", "MLO"];

function shape(tag, attributes, ...children) {
  const made = document.createElementNS(SVG, tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...children);
  return made;
}

/** With "./", no name can be taken for a scheme or a host. */
function urlOf({ stem }, frame) {
  return `./${stem.split("/").map(encodeURIComponent).join("/")}-${String(frame).padStart(5, "0")}.jpg`;
}

/** The slices or frames that an item can be scrolled through, in order. */
function framesFor({ input: { review }, finding }) {
  return review?.runs.find((frames) => frames.includes(finding?.slice)) ?? review?.runs.flat() ?? [];
}

function homeOf(item) {
  const frames = framesFor(item);
  return item.finding?.slice ?? item.input.frame ?? frames[frames.length >> 1];
}

const aspectOf = ({ review, spacing }) => review.aspect ?? (spacing ? spacing[0] / spacing[1] : 1);

/** A box of the input as it is shown: turned so that the breast hangs the usual way, and in its true shape. */
function placed(input, [x0, y0, x1, y1]) {
  const [x, y] = input.turned ? [-x1, -y1] : [x0, y0];
  return { x, y: y * aspectOf(input), width: x1 - x0, height: (y1 - y0) * aspectOf(input) };
}

const wholeOf = (input) => placed(input, input.review.tissue ?? input.review.area);

function closeUpOf(input, box) {
  const [{ x, y, width, height }, whole] = [placed(input, box), placed(input, input.review.area)];
  const side = Math.max((input.slices ? 2.5 : 1.3) * Math.max(width, height), whole.height / 8);
  return { x: x + (width - side) / 2, y: y + (height - side) / 2, width: side, height: side };
}

/** The region that a frame's verdict rests on. A normal frame has none, as it would be read as a lesion. */
function regionOf({ review }, frame) {
  const place = review.runs[0].indexOf(frame);
  return review.boxes && gravityOf(review.labels[place]) ? review.boxes[place] : null;
}

/** With `alone`, only the current finding has a box. */
function overlayOf(input, frame, size, { current, alone }) {
  const region = regionOf(input, frame);
  if (region) return [shape("rect", { ...placed(input, region), class: "box region" })];
  return itemsOf(input).flatMap((item) => {
    const { finding } = item;
    const seen = finding && frame >= finding.range[0] && frame < finding.range[1];
    if (!finding || !(item === current || (seen && !alone))) return [];
    const { x, y, width, height } = placed(input, finding.box);
    const gap = size / 80; // So that the line does not hide the lesion's margin.
    const depth = frame === finding.slice ? "own" : seen ? "seen" : "unseen";
    const kind = `${toneOf(finding.label)} ${depth} ${item === current ? "current" : "other"}`;
    return [
      shape("rect", { x: x - gap, y: y - gap, width: width + 2 * gap, height: height + 2 * gap, class: `box ${kind}` }),
      shape("text", { x: x - gap, y: y - 2 * gap, "font-size": size / 26, class: kind }, String(finding.number)),
    ];
  });
}

/** Calls `step` with a number of slices for each turn of the wheel, and as a finger or the mouse drags. */
function scrollable(target, step) {
  let [wheeled, drag] = [0, null];
  const onWheel = (event) => {
    if (event.ctrlKey) return; // That is the browser's zoom.
    event.preventDefault();
    wheeled += event.deltaMode ? Math.sign(event.deltaY) * WHEEL_STEP : event.deltaY;
    if (Math.abs(wheeled) < WHEEL_STEP) return;
    step(Math.sign(wheeled));
    wheeled = 0;
  };
  target.addEventListener("wheel", onWheel, { passive: false });
  target.onpointerdown = (event) => (drag = event.isPrimary ? event.clientX + event.clientY : null);
  target.onpointerup = target.onpointercancel = target.onpointerleave = () => (drag = null);
  target.onpointermove = (event) => {
    const steps = drag === null ? 0 : Math.trunc((event.clientX + event.clientY - drag) / DRAG_STEP);
    if (!steps) return;
    drag += steps * DRAG_STEP;
    step(steps);
  };
}

/** One input's pictures in an element of their own. */
class Stack {
  constructor(input, align = "xMidYMid") {
    this.input = input;
    this.images = new Map();
    this.pictures = shape("g", { transform: `scale(1 ${aspectOf(input)}) rotate(${input.turned ? 180 : 0})` });
    this.overlay = shape("g", {});
    this.svg = shape("svg", { preserveAspectRatio: `${align} meet`, role: "img" }, this.pictures, this.overlay);
    [this.caption, this.missing] = [element("span", "caption"), element("span", "missing")];
    this.element = element("div", "stack", this.svg, element("span", "title", input.title), this.caption, this.missing);
  }

  /** `current` is the item that is being read, and `ahead` the frames that may be wanted next. */
  show(frame, view, { overlay, ahead = [], ...boxes }) {
    const { input } = this;
    for (const each of [frame, ...ahead]) if (!this.images.has(each)) this.load(each);
    for (const [each, image] of this.images) image.setAttribute("visibility", each === frame ? "visible" : "hidden");
    this.frame = frame;
    this.svg.setAttribute("viewBox", [view.x, view.y, view.width, view.height].join(" "));
    this.overlay.replaceChildren(...(overlay ? overlayOf(input, frame, Math.max(view.width, view.height), boxes) : []));
    const total = input.slices ?? framesOf(input);
    const label = overlay && input.review.labels?.[input.review.runs[0].indexOf(frame)];
    const place = total > 1 && `${capital(terms.step_noun)} ${frame + 1} of ${number(total)}`;
    fill(this.caption, joined(place, place && label, place && frame === input.frame && "decides the clip"));
    this.svg.setAttribute("aria-label", printable(joined(input.title, place) || "The scan"));
    this.sayIfMissing();
  }

  load(frame) {
    const [x, y, right, bottom] = this.input.review.area;
    const href = urlOf(this.input.review, frame);
    const image = shape("image", { x, y, width: right - x, height: bottom - y, preserveAspectRatio: "none", href });
    image.addEventListener("error", () => {
      image.dataset.missing = href;
      this.sayIfMissing();
    });
    this.images.set(frame, image);
    this.pictures.append(image);
  }

  sayIfMissing() {
    const { missing } = this.images.get(this.frame).dataset;
    fill(this.missing, missing && `The picture is missing: ${missing}`);
  }
}

const sideOf = (input) => input.slices !== undefined || !isDone(input) ? viewOf(input).split(" ")[0] : "";
const projectionOf = (input) => viewOf(input).split(" ")[1] ?? "";

/**
 * Pairs as they are read: back to back, with the right breast on the left, and CC before MLO. A missing partner is
 * a text. Images that are not views of a breast stand alone.
 */
function hang(group) {
  const [pairs, others] = [[], []];
  for (const input of group) {
    const [side, projection] = [["Right", "Left"].indexOf(sideOf(input)), projectionOf(input)];
    let pair = pairs.find((each) => each.projection === projection && !each.sides[side]);
    if (side < 0) others.push([input]);
    else {
      if (!pair) pairs.push((pair = { projection, sides: [] }));
      pair.sides[side] = input;
    }
  }
  const order = ({ projection }) => (PROJECTIONS.includes(projection) ? PROJECTIONS.indexOf(projection) : 2);
  const filled = ({ projection, sides }) => ["right", "left"].map((side, n) => sides[n] ?? `No ${side} ${projection || "view"}`);
  return [...pairs.sort((a, b) => order(a) - order(b)).map(filled), ...others];
}

/** Of a hung input. Breasts share one scale, and meet at the chest wall, so that they can be compared. */
function hungView(input, group) {
  const whole = wholeOf(input);
  if (!input.slices) return whole;
  const all = group.filter((each) => each.review).map(wholeOf);
  const [width, height] = ["width", "height"].map((key) => Math.max(...all.map((each) => each[key])));
  const spare = (width - whole.width) * ({ Right: 1, Left: 0 }[sideOf(input)] ?? 0.5);
  return { x: whole.x - spare, y: whole.y - (height - whole.height) / 2, width, height };
}
