// One study on the whole screen: its views, the result that is being read, and the buttons and keys that mark it.

const INPUTS_AT_ONCE = 12; // An archive that reuses a study UID can put thousands in one row.
const WEAK = 0.25; // Beside the strongest sign, as on the live page.

const reading = { row: null, item: null, part: [], stack: null, hung: new Map(), frames: new Map() };
const display = { overlay: true, zoom: true, why: false };

// The list fills these in.
const leave = { toList() {}, toStudy() {}, toOriginal() {}, neighbour() {}, remember() {} };

/** Shows an item of a row, by default its first. */
function read(row, item = itemsOf(row.group[0])[0]) {
  const start = Math.floor(row.group.indexOf(item.input) / INPUTS_AT_ONCE) * INPUTS_AT_ONCE;
  const hangAgain = row !== reading.row || row.group[start] !== reading.part[0];
  if (item.input !== reading.item?.input) reading.stack = item.input.review && new Stack(item.input);
  Object.assign(reading, { row, item, part: row.group.slice(start, start + INPUTS_AT_ONCE) });
  if (hangAgain) {
    reading.frames = new Map(reading.part.map((input) => [input, homeOf(itemsOf(input)[0])]));
    showStudy();
  }
  reading.frames.set(item.input, homeOf(item));
  showStage();
  showFacts();
  showMarks();
  leave.remember();
}

function stepItem(step) {
  const items = reading.row.group.flatMap(itemsOf);
  const next = items[items.indexOf(reading.item) + step];
  if (next) read(reading.row, next);
  else leave.toStudy(step, { atEnd: step < 0 });
}

function scrollInput(input, steps) {
  const frames = framesFor(input === reading.item.input ? reading.item : { input });
  if (!frames.length) return;
  const place = frames.indexOf(reading.frames.get(input)) + steps;
  reading.frames.set(input, frames[clamp(place, 0, frames.length - 1)]);
  showFrames();
}

function toggle(option) {
  display[option] = !display[option];
  showStage();
  leave.remember();
}

// Pictures

function showStudy() {
  const { row, part } = reading;
  const names = [patientOf(row), nameOf(row)].filter(Boolean).map((name) => element("bdi", "", name));
  fill(byId("study"), verdictChip(row.verdict, row.group[0]), names);
  enable(byId("previous-study"), leave.neighbour(-1));
  enable(byId("next-study"), leave.neighbour(1));
  reading.hung.clear();
  const cell = (input) => {
    if (typeof input === "string") return element("div", "view absent", input);
    const align = { Right: "xMaxYMid", Left: "xMinYMid" }[sideOf(input)];
    const stack = input.review && new Stack(input, align);
    const shown = stack?.element ?? element("span", "", input.title ?? fileOf(input).split("/").at(-1));
    const open = () => input !== reading.item.input && read(row, itemsOf(input)[0]);
    const view = button(`view ${sideOf(input).toLowerCase()}`, open, shown, verdictChip(input.verdict, input));
    if (stack) scrollable(stack.element, (steps) => scrollInput(input, steps));
    reading.hung.set(input, { view, stack });
    return view;
  };
  const worthHanging = part.some((input) => input.review) && (part.length > 1 || part[0].slices);
  const pairs = worthHanging ? hang(part) : [];
  fill(byId("views"), pairs.map((pair) => element("div", pair.length > 1 ? "pair" : "single", pair.map(cell))));
  byId("reader").classList.toggle("alone", !worthHanging);
}

const pictureOf = ({ input, finding }) => (finding ? finding.picture : input.picture);
const focusOf = ({ input, finding }) => input.review && (finding?.box ?? regionOf(input, input.frame));
const isExplained = () => Boolean(pictureOf(reading.item) && (display.why || !reading.stack));
// A scan is read whole, so its close-up is the exception.
const isZoomed = () => Boolean(focusOf(reading.item)) && display.zoom === Boolean(reading.item.finding);

function explanation(url) {
  const image = Object.assign(element("img"), { alt: "Why the model gave this result", src: url });
  image.onerror = () => image.replaceWith(element("p", "quiet", `The picture is missing: ${url}`));
  return image;
}

function showStage() {
  const { item, stack } = reading;
  const none = isDone(item.input) ? "This run has no picture of it." : item.input.reason;
  const shown = isExplained() ? explanation(pictureOf(item)) : (stack?.element ?? element("p", "quiet", none));
  if (byId("stage").firstChild !== shown) fill(byId("stage"), shown);
  byId("reader").classList.toggle("explained", isExplained());
  const states = {
    overlay: [stack && !isExplained(), display.overlay],
    zoom: [focusOf(item) && !isExplained(), isZoomed()],
    why: [stack && pictureOf(item), isExplained()],
  };
  for (const [id, [enabled, pressed]] of Object.entries(states)) {
    enable(byId(id), enabled);
    press(byId(id), enabled && pressed);
  }
  showFrames();
}

function showFrames() {
  const { item, stack, part } = reading;
  const options = { overlay: display.overlay, current: item };
  for (const [input, hung] of reading.hung) {
    press(hung.view, input === item.input);
    hung.stack?.show(reading.frames.get(input), hungView(input, part), options);
  }
  const [frames, frame] = [framesFor(item), reading.frames.get(item.input)];
  const place = frames.indexOf(frame);
  Object.assign(byId("slider"), { max: frames.length - 1, value: place });
  byId("slider").classList.toggle("idle", frames.length < 2 || isExplained());
  if (!stack) return;
  const view = isZoomed() ? closeUpOf(item.input, focusOf(item)) : wholeOf(item.input);
  const ahead = frames.slice(Math.max(place - PRELOADED, 0), place + PRELOADED + 1);
  stack.show(frame, view, { ...options, ahead, alone: isZoomed() });
  byId("slider").setAttribute("aria-valuetext", stack.caption.textContent);
}

// Words

const line = (...parts) => element("p", "", ...parts);
const quiet = (...parts) => element("p", "quiet", ...parts);

function table(headings, lines) {
  const cells = (tag, texts) => element("tr", "", texts.map((text) => element(tag, "", String(text))));
  return element("table", "", cells("th", headings), lines.map((texts) => cells("td", texts)));
}

/** The terms that carry weight, strongest first. A faint one often contradicts the others. */
function signsOf(words) {
  const weights = new Map();
  for (const [, weight, terms] of words) {
    for (const term of terms?.split(" / ") ?? []) weights.set(term, (weights.get(term) ?? 0) + weight);
  }
  const ranked = [...weights].sort(([, a], [, b]) => b - a);
  return ranked.filter(([, weight]) => weight > 0 && weight >= WEAK * ranked[0][1]).map(([term]) => term);
}

// Each of these gives what a reader needs first, and then the technical details.

function aboutFinding(item) {
  const { label, probability, score, suspicion, slice, range, box, prototypes, rest, seenAs } = item.finding;
  const extent = range[1] - range[0] > 1 && `seen on ${range[0] + 1} to ${range[1]}`;
  const evidence = prototypes.map(([id, own, similarity, weight]) => [
    `${id} (${own})`, `${similarity.toFixed(2)} × ${weight.toFixed(2)} = ${(similarity * weight).toFixed(2)}`,
  ]);
  const [x0, y0, x1, y1] = box;
  return [
    [
      line(chip(toneOf(label), label), joined(`Suspicion ${share(suspicion)}`, seenAs && `detected as ${seenAs}`)),
      line(joined(sizeOf(item), `Slice ${slice + 1}`, extent)),
    ],
    [
      line(joined(`Detection score ${score.toFixed(3)}`, evidence.length && `probability of ${label} ${share(probability)}`)),
      line(`Box, in stored pixels from the top left: x ${x0} to ${x1}, y ${y0} to ${y1}`),
      evidence.length && table(["Prototype", `Similarity × weight to ${label}`], [...evidence, ["The rest", rest.toFixed(2)]]),
    ],
  ];
}

function aboutVolume({ input }) {
  const searched = input.searched !== undefined && `${number(input.searched)} of ${counted(input.slices, "slice")} searched`;
  const shown = input.review?.runs.flat().length;
  const [x0, y0, x1, y1] = input.region ?? [];
  return [
    [
      line(verdictChip(input.verdict, input), tally([input])),
      line(searched || counted(input.slices, "slice")),
      shown < input.slices && quiet(`Only ${counted(shown, "slice")} can be seen here. Read the whole view in your viewer.`),
    ],
    [input.region && line(`Searched within x ${x0} to ${x1}, y ${y0} to ${y1}`), input.stride && line(`Stride ${input.stride}`)],
  ];
}

function aboutImage({ input }) {
  const [faults, clip] = [input.faults ?? [], framesOf(input) > 1];
  const left = unanswered(input) - faults.filter(([, frame]) => frame !== null).length;
  const words = gravityOf(input.label ?? input.verdict) ? (input.words ?? []) : [];
  const [signs, called] = [signsOf(words), input.explained ? `the model's ${input.explained}` : "it"];
  return [
    [
      line(verdictChip(input.verdict, input), element("span", "unbroken", `Suspicion ${share(input.suspicion)}`)),
      signs.length && line(`Signs behind ${called}, strongest first: ${signs.join("; ")}`),
      clip && line(`Frame ${input.frame + 1} decides. Frames: ${tally([input])}`),
      ...faults.map(([status, frame, reason], index) => {
        const subject = element("b", "", `${frame === null ? "The file" : `Frame ${frame + 1}`} ${status}: `);
        return quiet(subject, reason === faults[index - 1]?.[2] ? "the same." : reason);
      }),
      left > 0 && line(`${counted(left, "more frame")} gave no result: see results.jsonl.`),
    ],
    [
      input.probabilities && line(joined(...input.probabilities.map(([name, value]) => `${name} ${share(value)}`))),
      words.length && table(["Term", "Word", "Weight"], words.map(([id, weight, term]) => [term ?? "Unnamed pattern", id, weight])),
    ],
  ];
}

function aboutUnanswered({ input }) {
  const original = input.original && button("", () => leave.toOriginal(input.original), "Find the original");
  return [[line(verdictChip(input.verdict, input), input.reason), original && line(original)], []];
}

function showFacts() {
  const { item } = reading;
  const { input } = item;
  const about = item.finding ? aboutFinding : !isDone(input) ? aboutUnanswered : input.slices ? aboutVolume : aboutImage;
  const [first, technical] = about(item);
  const missing = caveatChips([input]);
  fill(
    byId("facts"),
    element("h2", "", titleOf(item)),
    first,
    missing.length && line(missing),
    input.notes?.map((note) => quiet(element("b", "", "Note: "), note)),
    input.turned && input.review && quiet("Turned by 180° from how it is stored, to hang the usual way."),
    element("p", "quiet file", element("bdi", "", sliceFileOf(item) || input.source)),
  );
  const open = Boolean(byId("details").firstChild?.open);
  const summary = element("summary", "", "Technical details");
  fill(byId("details"), technical.some(Boolean) && Object.assign(element("details", "quiet", summary, technical), { open }));
}

// Marks

function markChip({ mark, label }) {
  return chip(`mark ${mark}`, mark === "wrong" ? `wrong: ${label || "which class?"}` : mark);
}

function showItems() {
  const { row, part } = reading;
  const entry = (item) => {
    const cells = marks.get(item.id);
    const name = element("span", "", item.input.title || row.group.length < 2 ? titleOf(item) : joined(fileOf(item.input), item.finding && titleOf(item)));
    const verdict = item.finding ? chip(toneOf(item.label), item.label) : verdictChip(item.input.verdict, item.input);
    const made = button("item", () => read(row, item), name, verdict, cells && markChip(cells));
    press(made, item === reading.item);
    return made;
  };
  const start = row.group.indexOf(part[0]);
  const turn = (input, text) => input && button("", () => read(row, itemsOf(input)[0]), text);
  const [items, focused] = [part.flatMap(itemsOf), byId("items").contains(document.activeElement)];
  fill(
    byId("items"),
    row.group.length > 1 || row.strays ? line(caveatChips(row.group, row.strays)) : null,
    turn(row.group[start - 1], `${number(start)} before these`),
    items.length > 1 && items.map(entry),
    turn(row.group[start + part.length], `${number(row.group.length - start - part.length)} more`),
  );
  const [list, current] = [byId("items"), byId("items").querySelector("[aria-pressed=true]")];
  if (current) list.scrollTop = current.offsetTop - (list.clientHeight - current.offsetHeight) / 2;
  if (focused) (current ?? byId("study")).focus({ preventScroll: true });
}

function showMarks() {
  const { item } = reading;
  const cells = marks.get(item.id);
  for (const control of byId("marking").querySelectorAll("[data-key]")) {
    enable(control, Boolean(item.id));
    press(control, cells && control.value === cells[control.name]);
  }
  enable(byId("unmark"), Boolean(cells));
  byId("truths").classList.toggle("asking", Boolean(cells) && !isSettled(item));
  showItems();
}

function markButton(name, value, key, text) {
  const onClick = () => {
    const { item } = reading;
    const changes = item.id && marks.get(item.id)?.[name] !== value;
    if (changes) setMark(item, name === "mark" && value, name === "label" && value);
  };
  const made = Object.assign(button(name === "mark" ? value : "", onClick, text, " ", element("kbd", "", key)), { name, value });
  made.dataset.key = key.toLowerCase();
  return made;
}

const KEYS = {
  arrowup: () => scrollInput(reading.item.input, -1),
  arrowdown: () => scrollInput(reading.item.input, 1),
  arrowleft: () => stepItem(-1),
  arrowright: () => stepItem(1),
  p: () => leave.toStudy(-1),
  n: () => leave.toStudy(1),
  o: () => byId("overlay").click(),
  z: () => byId("zoom").click(),
  e: () => byId("why").click(),
  delete: () => marks.has(reading.item.id) && setMark(reading.item),
  escape: () => leave.toList(),
};

function onKey(event) {
  if (byId("reader").hidden || event.ctrlKey || event.metaKey || event.altKey) return;
  const key = event.key.toLowerCase();
  const marker = [...byId("marking").querySelectorAll("[data-key]")].find((each) => each.dataset.key === key);
  if (!marker && !Object.hasOwn(KEYS, key)) return;
  event.preventDefault();
  if (event.repeat && !key.startsWith("arrow")) return;
  if (marker) marker.click();
  else KEYS[key]();
}

function setUpReader() {
  const calls = CALLS.map((call) => markButton("mark", call, call[0].toUpperCase(), capital(call)));
  const truths = CLASSES.map((name, index) => markButton("label", name, index < 9 ? String(index + 1) : "", name));
  fill(byId("calls"), element("span", "quiet", "The result is"), calls);
  fill(byId("truths"), element("span", "quiet", "True class"), truths, byId("unmark"));
  for (const id of Object.keys(display)) {
    byId(id).onclick = () => byId(id).getAttribute("aria-disabled") === "false" && toggle(id);
  }
  const actions = {
    ...{ back: "escape", unmark: "delete", "previous-study": "p", "next-study": "n" },
    ...{ "previous-item": "arrowleft", "next-item": "arrowright" },
  };
  for (const [id, key] of Object.entries(actions)) byId(id).onclick = KEYS[key];
  byId("slider").oninput = () => {
    reading.frames.set(reading.item.input, framesFor(reading.item)[byId("slider").value]);
    showFrames();
  };
  scrollable(byId("stage"), (steps) => isExplained() || scrollInput(reading.item.input, steps));
  addEventListener("keydown", onKey);
}
