// The rectangle that sets the scan area. Boxes are x0, y0, x1, y1 in the frame's own pixels.

const LEAST_DRAG = 24; // On the page. Less is a tap, or a glove that brushed the screen.
const ARROWS = { ArrowLeft: [0, -1], ArrowRight: [0, 1], ArrowUp: [1, -1], ArrowDown: [1, 1] };

const [stage, frame, outline] = ["stage", "frame", "box"].map((id) => document.getElementById(id));
let bounds = null; // Of the picture, while the picker is open.
let box = null;
let onChoice = null;
let drag = null;
let nudged = false;

export function open(region, area, chosen) {
  [bounds, onChoice] = [region, chosen];
  show(area);
}

export function close() {
  bounds = drag = null;
}

// With no area, the corners wait at the picture's own, where keys can reach them too.
export function show(area) {
  if (!bounds) return;
  box = area ?? bounds;
  const share = (at) => (100 * (box[at] - bounds[at % 2])) / (bounds[2 + (at % 2)] - bounds[at % 2]);
  outline.style.inset = `${share(1)}% ${100 - share(2)}% ${100 - share(3)}% ${share(0)}%`;
  outline.hidden = false;
}

const within = (value, axis) => Math.round(Math.min(Math.max(value, bounds[axis]), bounds[axis + 2]));
const sidesOf = (target) => target.dataset.corner?.split(",").map(Number);

function pointOf({ clientX, clientY }) {
  const { x, y, width, height } = frame.getBoundingClientRect();
  const shares = [(clientX - x) / width, (clientY - y) / height];
  return shares.map((share, axis) => bounds[axis] + share * (bounds[axis + 2] - bounds[axis]));
}

stage.onpointerdown = (event) => {
  if (!bounds || drag) return;
  drag = {
    pointer: event.pointerId,
    start: [event.clientX, event.clientY],
    before: box,
    origin: pointOf(event),
    sides: sidesOf(event.target),
  };
  stage.setPointerCapture(event.pointerId); // The drag may end beyond the edge.
};

stage.onpointermove = (event) => {
  if (drag?.pointer !== event.pointerId) return;
  const { start, before, origin } = drag, point = pointOf(event);
  const moved = point.map((value, axis) => value - origin[axis]);
  // A new rectangle is often begun on the old one's corner. It is known by passing the old one's middle.
  const passes = (side, axis) => moved[axis] / (before[(side + 2) % 4] - before[side]) > 0.5;
  if (drag.sides?.every(passes)) drag.sides = null;
  const { sides } = drag;
  // A corner keeps its distance from the finger, which would hide it.
  const ends = sides ? [sides.map((side) => before[(side + 2) % 4]), sides.map((side, axis) => before[side] + moved[axis])] : [origin, point];
  const far = Math.hypot(event.clientX - start[0], event.clientY - start[1]) >= (sides ? 1 : LEAST_DRAG);
  show(far ? [Math.min, Math.max].flatMap((pick) => [0, 1].map((axis) => within(pick(ends[0][axis], ends[1][axis]), axis))) : before);
};

stage.onpointerup = stage.onpointercancel = (event) => {
  if (drag?.pointer !== event.pointerId) return;
  if (event.type === "pointercancel") show(drag.before);
  else if (box !== drag.before) onChoice(box);
  drag = null;
};

outline.onkeydown = (event) => {
  if (!(event.key in ARROWS)) return;
  event.preventDefault();
  const [axis, direction] = ARROWS[event.key], side = sidesOf(event.target)[axis];
  const moved = box.with(side, within(box[side] + direction * (event.shiftKey ? 40 : 4), axis));
  if (moved[axis] < moved[axis + 2]) show(moved);
  nudged = true;
};

outline.onkeyup = () => {
  if (nudged) onChoice(box);
  nudged = false;
};
